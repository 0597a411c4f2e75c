"""Chooses the guesses that are worth a row, for the most tokens a second."""

import time
from itertools import accumulate
from typing import Any

from tailrace.backends.drafting import DRAFTED_SEQUENCES
from tailrace.config import MTPDecodingConfig, NGramDecodingConfig, SpeculativeConfig
from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.draft_model import DraftModel
from tailrace.engine.speculation.drafts import Drafter, Drafts
from tailrace.engine.speculation.lookup import Lookup
from tailrace.engine.speculation.own_layer import OwnLayer
from tailrace.engine.speculation.step_time import StepTime

# What the step's model leaves out, as a share of each further row's own time.
ROW_OVERHEAD = 0.15
# Two more kinds of guess: a token of text that a grammar forces, and the last one, which may run on past it.
FORCED_PRIORS = (0.9, 0.5)


class Speculator:
    def __init__(self, drafter: Drafter, max_draft_len: int) -> None:
        self._drafter, self._most = drafter, max_draft_len
        self._drafts: dict[int, Drafts] = {}
        self._time = StepTime()
        self._row_price = self._drafting = 0.0

    @classmethod
    def of(cls, config: SpeculativeConfig, backend: Any, slots: int) -> "Speculator":
        if isinstance(config, NGramDecodingConfig):
            return cls(Lookup(config), config.max_draft_len)
        if isinstance(config, MTPDecodingConfig):
            return cls(OwnLayer(backend.predictor, backend.info), config.most_guesses)
        return cls(
            DraftModel(backend.draft, backend.info, min(slots, DRAFTED_SEQUENCES)), config.max_draft_len
        )

    def propose(self, sequences: list[Sequence], price: float, most_rows: int) -> list[list[int]]:
        """For a step in which just these decode, at the pacer's `price`. Empty if none is worth it."""
        row_price = self._row_price = price / len(sequences)
        self._drafting, times = 0.0, self._time
        if times.computing(price) >= times.reading or not most_rows:  # The rows are no longer free.
            return []
        began = time.perf_counter()

        def rates(chances: list[float], seconds: float) -> list[float]:
            """With none of the guesses, the likeliest, the likeliest two..."""
            gains = accumulate(sorted(chances, reverse=True)[:most_rows], initial=float(len(sequences)))
            return [
                gain
                / (
                    seconds
                    + times.of(price + rows * row_price, len(sequences) + rows)
                    + ROW_OVERHEAD * times.computing(rows * row_price)
                )
                for rows, gain in enumerate(gains)
            ]

        for sequence in sequences:
            if sequence.id not in self._drafts:
                self._drafts[sequence.id] = Drafts((*self._drafter.priors, *FORCED_PRIORS))
        # The last token needs no row.
        wishes = [
            (each, self._drafts[each.id], min(self._most, each.last_computed - each.computed))
            for each in sequences
            if each.computed < each.last_computed
        ]
        unforced = [wish for wish in wishes if not (wish[0].guide and self._add_forced(*wish))]
        self._drafter.draft(unforced, lambda chances, seconds: max(rates(chances, seconds)))
        for sequence, drafts, _ in wishes:
            if sequence.guide:
                drafts.cut(sequence.guide.count_allowed(sequence.tokens, drafts.tokens))
        self._drafting = time.perf_counter() - began

        made = [self._drafts[each.id] for each in sequences]
        ranked = sorted((-chance, index) for index, drafts in enumerate(made) for chance in drafts.chances)
        options, counts = rates([-chance for chance, _ in ranked], self._drafting), [0] * len(made)
        for _, index in ranked[: options.index(max(options))]:
            counts[index] += 1
        return (
            [drafts.tokens[:count] for drafts, count in zip(made, counts, strict=True)] if any(counts) else []
        )

    def _add_forced(self, sequence: Sequence, drafts: Drafts, most: int) -> bool:
        forced = sequence.guide.forced_after(sequence.tokens, most) if sequence.guide else []
        for index, token in enumerate(forced, 1):
            drafts.add(token, len(self._drafter.priors) + (index == len(forced)))
        return bool(forced)

    def learn(self, rows: int, seconds: float) -> None:
        """Of the step last proposed for."""
        self._time.learn(rows * self._row_price, rows, max(seconds - self._drafting, 1e-6))

    def settle(self, sequence: Sequence, drawn: list[int]) -> None:
        if (drafts := self._drafts.get(sequence.id)) is not None:
            drafts.settle(drawn)

    def forget(self, sequence: Sequence) -> None:
        self._drafts.pop(sequence.id, None)
        self._drafter.forget(sequence.id)
