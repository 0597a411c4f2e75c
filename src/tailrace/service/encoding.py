"""Embeddings and reranking: texts become an encoder's sequences, and those come back as numbers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tailrace.backends.interface import Sampling
from tailrace.engine import SequenceRequest, SequenceUpdate
from tailrace.errors import ContextLengthError, InvalidRequestError
from tailrace.ops.interface import Floats
from tailrace.service.admission import Request
from tailrace.service.generation import Choice, Generation
from tailrace.service.loading import LoadedModel
from tailrace.service.prompts import Prompt, require_task
from tailrace.text import Tokenizer
from tailrace.types import (
    MAX_COUNT,
    SamplingParams,
    checked_integer,
    checked_text,
    checked_token_ids,
    invalid,
)

# The tokenizer takes hundreds of bytes for each token, so it gets no more than this at a time.
MAX_TEXT_CHARACTERS = 2**18

_NO_OUTPUT = SamplingParams(max_tokens=0, detokenize=False)
_NO_SAMPLING = Sampling()


class EncoderInput(NamedTuple):
    token_ids: list[int]
    truncated_tokens: int
    second_text: int | None = None


class EncoderInputs:
    """`truncate` is the most tokens to keep, special ones included; -1 is the model's context."""

    def __init__(self, model: LoadedModel) -> None:
        self._info = model.backend.info
        self._tokenizer = model.tokenizer
        self._pooling = model.pooling

    def texts(self, items: Iterable[Any], param: str, truncate: int | None = None) -> list[EncoderInput]:
        """Each item is text, or token ids that are used as they are."""
        require_task(self._info, "embed")
        items = list(items)
        texts = [item for item in items if isinstance(item, str)]
        before, _, after, _ = (
            self._require_tokenizer(param).frame(is_pair=False) if texts else ([], [], [], None)
        )
        limit = self._limit(truncate, len(before) + len(after))
        encoded, inputs = self._encode(texts, param, has_prefix=True), []
        for position, item in enumerate(items):
            if isinstance(item, str):
                ids, start, end = next(encoded), before, after
            else:
                ids, start, end = checked_token_ids(param, item, self._info.vocab_size), [], []
            kept = ids[: limit - len(start) - len(end)]
            inputs.append(
                self._checked(EncoderInput(start + kept + end, len(ids) - len(kept)), param, position)
            )
        return inputs

    def pairs(
        self,
        query: object,
        documents: Iterable[Any],
        truncate: int | None = None,
        max_document_tokens: int = MAX_COUNT,
    ) -> list[EncoderInput]:
        require_task(self._info, "rerank")
        before, between, after, first_type_between = self._require_tokenizer("query").frame(is_pair=True)
        special = len(before) + len(between) + len(after)
        room = self._limit(truncate, special + 1) - special
        (first,) = self._encode([query], "query", has_prefix=True)
        inputs = []
        for position, second in enumerate(self._encode(documents, "documents", has_prefix=False)):
            counts = _share(room, len(first), min(len(second), max_document_tokens))
            start = before + first[: counts[0]]
            pair = EncoderInput(
                start + between + second[: counts[1]] + after,
                len(first) + len(second) - sum(counts),
                None if first_type_between is None else len(start) + first_type_between,
            )
            inputs.append(self._checked(pair, "documents", position))
        return inputs

    def _limit(self, truncate: int | None, special_tokens: int) -> int:
        if truncate is None:
            return MAX_COUNT
        context = self._info.max_seq_len
        if truncate == -1:
            truncate = context
        return checked_integer("truncate_prompt_tokens", truncate, special_tokens + 1, context)

    def _checked(self, item: EncoderInput, param: str, position: int) -> EncoderInput:
        length, context = len(item.token_ids), self._info.max_seq_len
        if not length:
            raise InvalidRequestError(f"Item {position} of '{param}' is empty: it needs a token.", param)
        if length > context:
            raise ContextLengthError(
                f"This model's maximum context length is {context} tokens, but item {position} of '{param}' "
                f"needs {length}. Set 'truncate_prompt_tokens' to -1 to keep the start of it.",
                param,
            )
        if max(item.token_ids) >= self._info.vocab_size:  # An added token that the model has no row for.
            raise invalid(param, "text within the model's vocabulary", max(item.token_ids))
        return item

    def _encode(self, texts: Iterable[Any], param: str, has_prefix: bool) -> Iterator[list[int]]:
        assert self._pooling is not None
        tokenizer, prefix = self._require_tokenizer(param), self._pooling.prefix if has_prefix else ""
        group: list[str] = []
        characters = 0
        for text in texts:
            if len(checked_text(param, text)) > MAX_TEXT_CHARACTERS:
                message = (
                    f"'{param}' has a text of {len(text)} characters; the limit is {MAX_TEXT_CHARACTERS}."
                )
                raise ContextLengthError(message, param)
            if (characters := characters + len(text)) > MAX_TEXT_CHARACTERS:
                yield from tokenizer.encode_many(group)
                group, characters = [], len(text)
            group.append((prefix + text).lower() if self._pooling.lowers_case else prefix + text)
        yield from tokenizer.encode_many(group)

    def _require_tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(f"'{param}' is text, but skip_tokenizer_init is set.", param)
        return self._tokenizer


def _share(room: int, first: int, second: int) -> tuple[int, int]:
    """How many tokens of each text fit. As in transformers, the longer gives way first."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


class _Encoding(Choice):
    def __init__(self, item: EncoderInput) -> None:
        request = Request(
            prompt=Prompt(item.token_ids, None, "input"),
            truncated_tokens=item.truncated_tokens,
            params=_NO_OUTPUT,
            max_tokens=0,
            sampling=_NO_SAMPLING,
            cache_salt=None,
        )
        super().__init__(request, 0, None)
        self._item = item
        self.values = b""

    def for_engine(self, offline: bool, siblings: Sequence[Choice]) -> SequenceRequest:
        item = self._item
        return SequenceRequest(id=self.id, prompt=item.token_ids, max_tokens=0, second_text=item.second_text)

    def extend(self, update: SequenceUpdate) -> None:
        self.values = update.encoding or b""
        self.finish("stop")


class Encodings(Generation):
    """The inputs of one call. Submit it, and wait with a `Reader`, as for any generation."""

    def __init__(self, inputs: Sequence[EncoderInput]) -> None:
        super().__init__((), None, streaming=False)
        self._encodings = [_Encoding(item) for item in inputs]
        self.choices = list(self._encodings)
        self.open_choices = len(inputs)
        self.prompt_tokens = sum(len(item.token_ids) for item in inputs)
        self.truncated_tokens = sum(item.truncated_tokens for item in inputs)

    def values(self) -> Floats:
        """A row for each input, once all have finished."""
        joined = b"".join(each.values for each in self._encodings)
        return np.frombuffer(joined, "<f4").reshape(len(self._encodings), -1)
