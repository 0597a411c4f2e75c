"""The prompt in which a decoder reranker reads a query and a document."""

import re
from typing import Self

from tailrace.checkpoint.pooling import Pooling
from tailrace.errors import CheckpointError, InvalidRequestError
from tailrace.text import Tokenizer

_PLACEHOLDER = re.compile(r"\{(query|document)\}")


class ScoreTemplate:
    """A chat template with the roles `query` and `document`, or a GGUF file's `rerank` template.

    As in a chat, a control token that a request's text spells out stays plain text.
    """

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling) -> None:
        self._tokenizer, self._instruction = tokenizer, pooling.prefix
        self._gguf_template: str | None = None

    @classmethod
    def find(cls, tokenizer: Tokenizer, pooling: Pooling, is_given: bool) -> Self | None:
        """Returns None if the pair is only joined, by the tokenizer's special tokens.

        `is_given` says that the chat template is the user's, which wins over the checkpoint's files.
        """
        if pooling.has_messages is False and not is_given:
            return None
        template = cls(tokenizer, pooling)
        if pooling.gguf_template and not is_given:
            template._gguf_template = tokenizer.control_tokens.mark(pooling.gguf_template)
        if template._shows("query", "document"):
            return template
        if pooling.has_messages:
            raise CheckpointError(
                "This reranker needs a chat template that shows messages with the roles 'query' and "
                "'document', and has none. Give one with the `chat_template` option."
            )
        return None

    def takes_instruction(self) -> bool:
        return self._shows("system")

    def encode(self, query: str, document: str, instruction: str | None) -> list[int]:
        texts = {"system": instruction or self._instruction, "query": query, "document": document}
        return self._tokenizer.encode_marked(self._render(texts), add_special_tokens=False)

    def _render(self, texts: dict[str, str]) -> str:
        if self._gguf_template is not None:
            return _PLACEHOLDER.sub(lambda found: texts[found[1]], self._gguf_template)
        messages = [
            {"role": role, "content": text} for role, text in texts.items() if text or role != "system"
        ]
        control = self._tokenizer.control_tokens
        return self._tokenizer.render_chat(messages, control, add_generation_prompt=False)

    def _shows(self, *roles: str) -> bool:
        probes = {role: f"probe_of_{role}" for role in ("system", "query", "document")}
        if self._gguf_template is None and not self._tokenizer.has_chat_template:
            return False
        try:
            text = self._render(probes if "system" in roles else probes | {"system": ""})
        except InvalidRequestError:  # Many templates raise for a role that they do not know.
            return False
        return all(probes[role] in text for role in roles)
