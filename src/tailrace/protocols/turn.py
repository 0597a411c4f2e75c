"""One assistant turn as parts, for the protocols whose replies are lists of blocks or items."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tailrace.errors import InvalidRequestError
from tailrace.protocols.handlers import GeneratedReply
from tailrace.protocols.requests import GenerationRequest
from tailrace.service import ChatRequest, Generation, ModelService, Part, Prompt, Reader, Reasoning
from tailrace.types import FinishReason, SamplingParams

_INLINE_TOKENS = 256


class TurnReply(GeneratedReply):
    """`params.max_tokens` gives way to the context: agents ask for tens of thousands, whatever the model."""

    def __init__(
        self, service: ModelService, request: GenerationRequest, chat: ChatRequest, params: SamplingParams
    ) -> None:
        service.check_room(1)
        prepared = service.chat.prepare(chat, params, request.cache_salt)
        params = prepared.params
        self.prompt_tokens = _length(prepared.prompt)
        room = max(1, service.info.max_seq_len - self.prompt_tokens)
        if (params.max_tokens or 0) > room:
            params = dataclasses.replace(params, max_tokens=room)
        self.request = service.admission.admit(
            prepared.prompt, params, request.cache_salt, {"temperature": 1.0}
        )
        self.generation = Generation([self.request], service.tokenizer, streaming=bool(request.stream))
        self.reader = Reader(self.generation)
        self.finish_reason: FinishReason | None = None
        self.reasoning_tokens = 0
        self._parser = prepared.parser_for(self.generation.choices[0])
        self._may_reason = service.chat.has_reasoning

    @property
    def is_heavy(self) -> bool:
        return len(self.generation.choices[0].pieces) - self.reader.tokens_read > _INLINE_TOKENS

    def read_parts(self) -> list[Part]:
        """What is new. `finish_reason` is set by the call that gives the last of it."""
        parts: list[Part] = []
        start = self.reader.tokens_read
        for delta in self.reader.read():
            fed = 0
            # Token by token while it lasts, so that the reasoning can be counted.
            for position in range(start, self.reader.tokens_read):
                if not self._may_reason:
                    break
                piece = delta.choice.pieces[position]
                fed += len(piece)
                for part in self._parser.feed(piece):
                    parts.append(part)
                    self._may_reason = isinstance(part, Reasoning)
                    if self._may_reason:
                        self.reasoning_tokens = position + 1
            parts += self._parser.feed(delta.text[fed:])
            if delta.finish_reason is not None:
                parts += self._parser.finish()
                self.finish_reason = delta.finish_reason
        return parts


def count_tokens(
    service: ModelService, request: GenerationRequest, chat: ChatRequest, params: SamplingParams
) -> int:
    return _length(service.chat.prepare(chat, params, request.cache_salt).prompt)


@contextmanager
def field_names(names: Mapping[str, str]) -> Iterator[None]:
    """Makes the service's errors call each field by the protocol's name for it."""
    try:
        yield
    except InvalidRequestError as error:
        if (name := names.get(error.param or "")) is None:
            raise
        raise type(error)(str(error).replace(f"'{error.param}", f"'{name}", 1), name) from None


def _length(prompt: Prompt) -> int:
    return prompt.omitted_tokens + len(prompt.token_ids)
