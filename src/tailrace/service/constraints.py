"""Turns `allowed_token_ids`, `bad`, `bad_token_ids` and `thinking_token_budget` into the engine's tables."""

import dataclasses
from collections.abc import Collection, Iterable

import numpy as np

from tailrace.engine.constraints import BadEndings, Constraints, id_bytes, mask_of
from tailrace.engine.grammars import Grammar, Guide
from tailrace.engine.thinking_budget import ThinkingBudget
from tailrace.errors import InvalidRequestError
from tailrace.service.vocabulary import VocabularyIndex
from tailrace.types import SamplingParams, checked_token_ids

_BAN_FIELDS = ("allowed_token_ids", "bad", "bad_token_ids")


@dataclasses.dataclass(frozen=True, slots=True)
class ReasoningTags:
    """How a model marks its reasoning, which `thinking_token_budget` needs in order to count and close it."""

    opener: str
    closer: str
    is_open: bool
    """The prompt has opened the reasoning already."""
    closing: str
    """The text to force when the budget is spent. It contains `closer`."""


def constraints_of(
    params: SamplingParams, reasoning: ReasoningTags | None, index: VocabularyIndex
) -> Constraints | None:
    """Returns None if nothing is constrained. Without `reasoning`, a budget has nothing to close."""
    budget = _budget(params, reasoning, index) if reasoning else None
    fields = tuple(name for name in _BAN_FIELDS if getattr(params, name))
    if not fields and budget is None:
        return None
    words, sequences = _word_endings(params.bad or (), index), _sequence_endings(params, index.size)
    size = -(-index.size // 32) * 4
    # The bits past the vocabulary are cleared too, or they would hide a mask that allows nothing.
    allowed = ~mask_of([*words.pop(b"", ()), *sequences.pop(b"", ()), *range(index.size, 8 * size)], size)
    if params.allowed_token_ids:
        allowed &= mask_of(checked_token_ids("allowed_token_ids", params.allowed_token_ids, index.size), size)
    return Constraints(
        allowed=allowed.tobytes(),
        bad_words=BadEndings(words, max(map(len, words), default=0)),
        bad_sequences=BadEndings(sequences, max(map(len, sequences), default=0)),
        ban_fields=fields,
        budget=budget,
        vocabulary=index.vocabulary if budget or words else None,
    )


def require_a_first_token(
    params: SamplingParams, constraints: Constraints, grammar: Grammar | None, excluded: Collection[int]
) -> None:
    """Refuses bans that leave nothing to start with. The sampler itself rules out the `excluded` tokens."""
    if not constraints.ban_fields:
        return
    mask = np.frombuffer(constraints.allowed, np.uint8) & ~mask_of(excluded, len(constraints.allowed))
    which = "that may come before 'min_tokens' " if params.min_tokens else ""
    if grammar is not None:
        mask &= np.frombuffer(Guide(grammar, 0).mask_after(()), np.uint8)
        which = "that the output's format may start with "
    if not mask.any():
        raise constraints.refusal(which)


def _word_endings(words: Iterable[str], index: VocabularyIndex) -> dict[bytes, list[int]]:
    """Bans every run of whole tokens that spells a word, with or without a space before it.

    Banning only the tokenizer's own spelling is not enough, since models then write the word in other pieces.
    """
    endings: dict[bytes, list[int]] = {}
    bare = {(word.lstrip(" ") or word).encode() for word in words}
    for text in bare | {b" " + word for word in bare}:
        for cut in range(len(text)):
            if last := index.ids_by_piece.get(text[cut:]):
                endings.setdefault(text[:cut], []).extend(last)
    return endings


def _sequence_endings(params: SamplingParams, vocab_size: int) -> dict[bytes, list[int]]:
    entries = params.bad_token_ids or ()
    singles = (each for each in entries if isinstance(each, int))
    endings = {b"": checked_token_ids("bad_token_ids", singles, vocab_size)}
    for sequence in (each for each in entries if not isinstance(each, int)):
        *head, last = checked_token_ids("bad_token_ids", sequence, vocab_size)
        endings.setdefault(id_bytes(*head), []).append(last)
    return endings


def _budget(params: SamplingParams, tags: ReasoningTags, index: VocabularyIndex) -> ThinkingBudget | None:
    name, tokens = "thinking_token_budget", params.thinking_token_budget
    if tokens is None or (params.max_tokens is not None and tokens >= params.max_tokens):
        return None
    if params.use_beam_search:
        raise InvalidRequestError(f"'{name}' cannot be used with 'use_beam_search'.", name)
    if (closing := index.spell(tags.closing)) is None:
        raise InvalidRequestError(
            f"'{name}' needs this model to write {tags.closing!r}, which it cannot.", name
        )
    closer, pieces = tags.closer.encode(), index.vocabulary.pieces
    # If the model is part of the way through a closer of several tokens, only the rest is forced.
    closings, written, start = {b"": closing}, b"", tags.closing.encode().index(closer)
    for count, token in enumerate(closing, 1):
        written += pieces[token]
        if start < len(written) < start + len(closer):
            closings[written[start:]] = closing[count:]
    return ThinkingBudget(
        tokens=tokens,
        opener=tags.opener.encode(),
        closer=closer,
        is_open=tags.is_open,
        closings=closings,
        continuations=index.continuations,
    )
