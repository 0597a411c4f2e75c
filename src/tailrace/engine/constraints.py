"""Allowed tokens, bad words and a thinking budget, combined with any grammar into one mask for each token.

A mask depends only on the tokens before it, so preemption, draft tokens and the load cannot change it.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from tailrace.engine.grammars import Guide, Vocabulary
from tailrace.engine.thinking_budget import Progress, ThinkingBudget
from tailrace.errors import InvalidRequestError

Mask = NDArray[np.uint8]
"""Bit i is set if token i may come next. It has whole 32-bit words."""


class BadEndings(msgspec.Struct, frozen=True):
    """The tokens that would complete something banned, by how the output's last tokens are spelled."""

    tokens_after: dict[bytes, list[int]] = {}
    longest: int = 0
    """The length of the longest key."""

    def after(self, output: Sequence[int], spell: Callable[[int], bytes]) -> Iterator[int]:
        ending = b""
        for token in reversed(output):
            if len(ending := spell(token) + ending) > self.longest:
                return
            yield from self.tokens_after.get(ending, ())


class Constraints(msgspec.Struct, frozen=True, kw_only=True):
    allowed: bytes
    """The mask of the tokens that are not ruled out at every position."""
    bad_words: BadEndings = BadEndings()
    """Its keys are text."""
    bad_sequences: BadEndings = BadEndings()
    """Its keys are ids, as `id_bytes` spells them."""
    ban_fields: tuple[str, ...] = ()
    """The request's fields that rule tokens out, for errors."""
    budget: ThinkingBudget | None = None
    vocabulary: Vocabulary | None = None
    """Only bad words and a budget need it."""

    def refusal(self, which: str = "") -> InvalidRequestError:
        """The error for bans that leave no token. `which` describes the tokens that were candidates."""
        fields = " and ".join(f"'{name}'" for name in self.ban_fields)
        message = f"No token can be generated: every one {which}is ruled out by {fields}."
        return InvalidRequestError(message, self.ban_fields[0])


def id_bytes(*tokens: int) -> bytes:
    return array("i", tokens).tobytes()


def mask_of(tokens: Iterable[int], size: int) -> Mask:
    """Returns a mask of `size` bytes."""
    mask, ids = np.zeros(size, np.uint8), np.fromiter(tokens, np.int64)
    np.bitwise_or.at(mask, ids >> 3, (1 << (ids & 7)).astype(np.uint8))
    return mask


class ConstraintGuide:
    """One sequence's place in its constraints and its grammar. It is used as a `Guide` is."""

    def __init__(self, constraints: Constraints, grammar: Guide | None, prompt_length: int) -> None:
        self._constraints, self._grammar = constraints, grammar
        self._allowed = np.frombuffer(constraints.allowed, np.uint8)
        self._pieces = constraints.vocabulary.pieces if constraints.vocabulary else []
        self._budget = constraints.budget
        self._progress = self._budget.start() if self._budget else Progress("after")
        self._prompt_length = self._consumed = prompt_length
        self._always_restricts = grammar is not None or bool(constraints.ban_fields)
        self.is_restricting = self._always_restricts
        """Whether the last masks may have ruled a token out. A backend keeps them until it gets others."""
        self.error: str | InvalidRequestError | None = None

    def needs_mask(self, tokens: Sequence[int], position: int) -> bool:
        """Whether a step that samples up to `position` needs masks. `tokens` may lack those in flight.

        A budget alone needs none until it is nearly spent, and one more afterwards to lift the last.
        """
        if self.is_restricting or self._budget is None:
            return self.is_restricting
        return self._budget.may_restrict(self._after(tokens), position - len(tokens))

    def mask_after(self, tokens: Sequence[int], drafts: Sequence[int] = ()) -> bytes:
        """The next token's mask and one after each of `drafts`, or a single one that holds for them all."""
        steps = [self._after(tokens)]
        for token in drafts:
            steps.append(self._advanced(steps[-1], token))
        forced = [self._budget.allowed(each) if self._budget else () for each in steps]
        self.is_restricting = self._always_restricts or any(forced)
        if not self.is_restricting:
            return self._constraints.allowed
        masks = np.full((len(steps), len(self._allowed)), 0xFF, np.uint8)
        if self._grammar:
            masks &= np.frombuffer(self._grammar.mask_after(tokens, drafts), np.uint8).reshape(masks.shape)
        for count, mask in enumerate(masks):
            unbanned = self._unbanned(tokens, drafts[:count])
            # The grammar outranks the budget, and the budget the bans, or reasoning might never be closed.
            if forced[count] and _narrow(mask, mask_of(forced[count], len(mask))):
                _narrow(mask, unbanned)
            else:
                mask &= unbanned
        self.error = self._grammar.error if self._grammar else None
        if self.error is None and self._constraints.ban_fields and not masks.any(axis=1).all():
            self.error = self._constraints.refusal(
                "that the output's format allows " if self._grammar else ""
            )
        return masks.tobytes()

    def forced_after(self, tokens: Sequence[int], most: int) -> list[int]:
        if closing := self._after(tokens).to_force:
            return list(closing[:most])
        return self._grammar.forced_after(tokens, most) if self._grammar else []

    def count_allowed(self, tokens: Sequence[int], drafts: list[int]) -> int:
        allowed = self._grammar.count_allowed(tokens, drafts) if self._grammar else len(drafts)
        for count, token in enumerate(drafts[:allowed]):
            if not self._unbanned(tokens, drafts[:count])[token >> 3] >> (token & 7) & 1:
                return count
        return allowed

    def _after(self, tokens: Sequence[int]) -> Progress:
        for token in tokens[self._consumed :]:
            self._progress = self._advanced(self._progress, token)
        self._consumed = len(tokens)
        return self._progress

    def _advanced(self, progress: Progress, token: int) -> Progress:
        return self._budget.after(progress, token, self._pieces[token]) if self._budget else progress

    def _unbanned(self, tokens: Sequence[int], drafts: Sequence[int]) -> Mask:
        words, sequences = self._constraints.bad_words, self._constraints.bad_sequences
        start = max(self._prompt_length, len(tokens) - max(words.longest, sequences.longest))
        output = [*tokens[start:], *drafts]
        banned = [*sequences.after(output, id_bytes)]
        if words.longest:
            banned += words.after(output, self._pieces.__getitem__)
        return self._allowed & ~mask_of(banned, len(self._allowed)) if banned else self._allowed


def _narrow(mask: Mask, other: Mask) -> bool:
    """Leaves in `mask` the tokens that both allow, unless there are none. True if there are some."""
    if overlaps := bool((mask & other).any()):
        mask &= other
    return overlaps
