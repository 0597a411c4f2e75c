"""A sequence's guesses, and how often those of each kind have come true."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from tailrace.engine import sequence

# A prior counts as this many guesses, and each new guess of a kind leaves the earlier ones this weight.
PRIOR_WEIGHT, MEMORY = 4, 0.97
USUAL_CHANCE = 0.6


class Drafts:
    def __init__(self, priors: Sequence[float]) -> None:
        """`priors` has the chance of a guess of each kind, given that those before it stand."""
        self.tokens: list[int] = []
        self.chances: list[float] = []
        """That the token and all before it stand."""
        self._kinds: list[int] = []
        self._priors = priors
        self._hits, self._tries = [0.0] * len(priors), [0.0] * len(priors)

    def add(self, token: int, kind: int) -> None:
        own = (self._hits[kind] + PRIOR_WEIGHT * self._priors[kind]) / (self._tries[kind] + PRIOR_WEIGHT)
        self.chances.append(own * (self.chances[-1] if self.chances else 1))
        self.tokens.append(token)
        self._kinds.append(kind)

    def cut(self, count: int) -> None:
        del self.tokens[count:], self.chances[count:], self._kinds[count:]

    def usual_chance(self, prior: float) -> float:
        """Of a guess not yet made."""
        return (sum(self._hits) + PRIOR_WEIGHT * prior) / (sum(self._tries) + PRIOR_WEIGHT)

    def settle(self, drawn: Sequence[int]) -> None:
        """Learns from the step's tokens, also about a guess that was not worth a row."""
        for guess, kind, token in zip(self.tokens, self._kinds, drawn, strict=False):
            self._hits[kind] = self._hits[kind] * MEMORY + (guess == token)
            self._tries[kind] = self._tries[kind] * MEMORY + 1
        if not self.tokens and any(self._tries):  # Or guesses that were given up would never be tried again.
            self._hits, self._tries = (
                [each * MEMORY for each in counts] for counts in (self._hits, self._tries)
            )
        self.tokens, self.chances, self._kinds = [], [], []


Wish: TypeAlias = tuple[sequence.Sequence, Drafts, int]
"""A sequence, where its guesses go, and the most that it can use."""
Rate: TypeAlias = Callable[[list[float], float], float]
"""The tokens a second to expect, from guesses with these chances that took these seconds to make."""


def is_worth_a_round(wishes: list[Wish], going: list[Wish], rate: Rate, began: float, seconds: float) -> bool:
    """Whether one more guess for each of `going` would repay the `seconds` that it takes."""
    chances, spent = [each for _, drafts, _ in wishes for each in drafts.chances], time.perf_counter() - began
    hoped = [(drafts.chances or [1])[-1] * drafts.usual_chance(USUAL_CHANCE) for _, drafts, _ in going]
    return rate(chances + hoped, spent + seconds) > rate(chances, spent)


class Drafter(Protocol):
    @property
    def priors(self) -> Sequence[float]: ...

    def draft(self, wishes: list[Wish], rate: Rate) -> None: ...

    def forget(self, sequence_id: int) -> None: ...
