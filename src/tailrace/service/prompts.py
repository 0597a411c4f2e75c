"""Text in: strings, token ids and conversations become checked prompts."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tailrace.backends.interface import BackendInfo, Task
from tailrace.errors import ContextLengthError, InvalidRequestError
from tailrace.text import Tokenizer
from tailrace.text.long_text import encode_end
from tailrace.types import checked_text, checked_token_ids, invalid

# Bounds the time that one prompt may take to tokenize.
_CHARACTERS_PER_CONTEXT_TOKEN = 32
_CHARACTERS_ALWAYS_TAKEN = 2**20

_RESERVED_TEMPLATE_VARIABLES = frozenset(
    {"self", "messages", "add_generation_prompt", "continue_final_message", "tools", "documents"}
)
_USES: dict[Task, str] = {
    "generate": "generates text",
    "embed": "makes embeddings (/v1/embeddings, LLM.embed)",
    "rerank": "scores documents against a query (/v1/rerank, LLM.score)",
}


def require_task(info: BackendInfo, task: Task) -> None:
    if info.task != task:
        raise InvalidRequestError(f"This model cannot {task}: it {_USES[info.task]}.", "model")


class Prompt(msgspec.Struct, frozen=True):
    """Not empty, and every id is in the vocabulary."""

    token_ids: list[int]
    text: str | None
    param: str
    """The request field that it came from, for errors."""
    is_chat: bool = False
    omitted_tokens: int = 0
    """Come before `token_ids`, which alone are then too many for the context."""


class PromptMaker:
    def __init__(self, tokenizer: Tokenizer | None, info: BackendInfo) -> None:
        self._tokenizer = tokenizer
        self._info = info
        self._max_characters = max(_CHARACTERS_ALWAYS_TAKEN, _CHARACTERS_PER_CONTEXT_TOKEN * info.max_seq_len)

    def from_ids(self, ids: object, param: str = "prompt", *, is_chat: bool = False) -> Prompt:
        require_task(self._info, "generate")
        token_ids = checked_token_ids(param, ids, self._info.vocab_size)
        if not token_ids:
            raise InvalidRequestError(f"'{param}' is empty: it needs at least one token.", param)
        return Prompt(token_ids, None, param, is_chat)

    def from_text(
        self, text: str, add_special_tokens: bool, param: str = "prompt", *, is_chat: bool = False
    ) -> Prompt:
        tokenizer = self.require_tokenizer(param)
        if len(checked_text(param, text)) > self._max_characters:
            raise ContextLengthError(
                f"The prompt has {len(text)} characters, over the limit of {self._max_characters} "
                f"for this model's context of {self._info.max_seq_len} tokens.",
                param,
            )
        omitted, ids = encode_end(tokenizer, text, add_special_tokens, self._info.max_seq_len)
        # A tokenizer may know added tokens that the model has no row for.
        return Prompt(self.from_ids(ids, param).token_ids, text, param, is_chat, omitted)

    def from_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """By default a new turn is opened, unless the last one is to be continued."""
        tokenizer = self.require_tokenizer("messages")
        if not messages or not all(isinstance(message, Mapping) for message in messages):
            raise invalid("messages", "a list of one or more messages, each with a role", messages)
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise invalid("chat_template_kwargs", "a map from names to values", variables)
        if reserved := sorted(_RESERVED_TEMPLATE_VARIABLES.intersection(variables)):
            message = f"'chat_template_kwargs' cannot set '{reserved[0]}'."
            raise InvalidRequestError(message, "chat_template_kwargs")
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message

        def render(documents: Any) -> str:
            return tokenizer.render_chat(
                messages,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                documents=documents,
                **variables,
            )

        text = render(documents or None)
        if documents and text == render(None):
            raise InvalidRequestError("This model's chat template does not use 'documents'.", "documents")
        return self.from_text(text, add_special_tokens, "messages", is_chat=True)

    def require_tokenizer(self, param: str) -> Tokenizer:
        require_task(self._info, "generate")
        if self._tokenizer is None:
            message = f"'{param}' is text, but only token ids can be used with skip_tokenizer_init."
            raise InvalidRequestError(message, param)
        return self._tokenizer
