"""Counts a sequence's reasoning tokens, and says which tokens must close the reasoning when they run out.

Tags are matched in the output's bytes, as the output parser does, so every spelling of a tag counts.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

_LONGEST_CHARACTER = 4


class Progress(NamedTuple):
    """What the output so far means for the budget. It is a value, so looking past draft tokens is free."""

    phase: Literal["before", "reasoning", "closing", "after"]
    text: bytes = b""
    """Before the reasoning, what has been written of the opener. Inside it, the last few bytes."""
    spent: int = 0
    to_force: tuple[int, ...] = ()


class ThinkingBudget(msgspec.Struct, frozen=True, kw_only=True):
    tokens: int
    """How many may follow the opener. Up to three more may be needed to finish a character."""
    opener: bytes
    closer: bytes
    is_open: bool
    """The prompt has opened the reasoning already."""
    closings: dict[bytes, tuple[int, ...]]
    """The tokens to force, by the start of `closer` that the reasoning ends with. One key is empty."""
    continuations: tuple[tuple[int, ...], ...]
    """At index n - 1, the tokens that consist of at most n UTF-8 continuation bytes."""

    def start(self) -> Progress:
        return self._reasoning(b"", 0) if self.is_open else Progress("before")

    def after(self, progress: Progress, token: int, piece: bytes) -> Progress:
        phase, text, spent, to_force = progress
        if phase == "reasoning":
            return self._reasoning(text + piece, spent + 1)
        if phase == "before":
            text, opener = (text + piece).lstrip(), self.opener.lstrip()
            if text.startswith(opener):
                return self._reasoning(text[len(opener) :], 0)
            if opener.startswith(text):
                return Progress("before", text)
        # The token differs from the forced one only if a grammar ruled that out. The grammar then goes on.
        elif phase == "closing" and token == to_force[0] and len(to_force) > 1:
            return Progress("closing", to_force=to_force[1:])
        return Progress("after")

    def allowed(self, progress: Progress) -> Sequence[int]:
        """The only tokens that may come next, or none if the budget leaves the choice to the model."""
        if progress.phase == "reasoning" and progress.spent >= self.tokens:
            return self._finishing_character(progress.text)
        return progress.to_force[:1]

    def may_restrict(self, progress: Progress, ahead: int) -> bool:
        """Whether `allowed` could name tokens, now or after up to `ahead` tokens that are not known yet."""
        if progress.phase in ("closing", "after"):
            return progress.phase == "closing"
        return progress.spent + ahead >= self.tokens

    def _reasoning(self, text: bytes, spent: int) -> Progress:
        if self.closer in text:
            return Progress("after")
        if spent < self.tokens or (
            spent < self.tokens + _LONGEST_CHARACTER and self._finishing_character(text)
        ):
            return Progress("reasoning", text[-max(len(self.closer), _LONGEST_CHARACTER) :], spent)
        return Progress("closing", to_force=self.closings[max(filter(text.endswith, self.closings), key=len)])

    def _finishing_character(self, text: bytes) -> Sequence[int]:
        """The tokens that go on with an unfinished last character, and cannot begin another."""
        for written, byte in enumerate(reversed(text[1 - _LONGEST_CHARACTER :]), 1):
            if not is_continuation(byte):
                length = 1 if not 0xC2 <= byte <= 0xF4 else 2 if byte < 0xE0 else 3 if byte < 0xF0 else 4
                return self.continuations[length - written - 1] if written < length else ()
        return ()


def is_continuation(byte: int) -> bool:
    return 0x80 <= byte < 0xC0
