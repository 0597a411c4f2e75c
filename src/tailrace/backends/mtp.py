"""Runs a checkpoint's MTP layer beside its model, on any device.

The layer's row for a position reads the model's states there, and the token after it. It runs on every row
of every step, so its KV lies in the same blocks as the model's, and is shared and recomputed with them.
"""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np

from tailrace.backends.interface import NO_TOKEN
from tailrace.backends.slots import StepRows
from tailrace.ops.interface import Integers

States = TypeVar("States")


class MtpRunner(ABC, Generic[States]):
    """See `interface.MtpLayer`. `States` is the device's array of hidden states, a row for each token."""

    def follow(self, states: States, rows: StepRows) -> None:
        """After a step's sampling, with the states of all its rows."""
        self._states = self._predict(states, rows)
        places = zip(rows.slots[rows.wanted].tolist(), rows.positions[rows.wanted].tolist(), strict=True)
        self._row_at = {place: row for row, place in enumerate(places)}

    def draft(self, slots: list[int], positions: list[int], is_first: bool) -> list[int]:
        sources = [
            self._row_at.get((slot, at - (not is_first))) for slot, at in zip(slots, positions, strict=True)
        ]
        if None in sources:  # A chunk ended just before its last token.
            return [NO_TOKEN] * len(slots)
        states = self._take(self._states, [row for row in sources if row is not None])
        own_slots, at = np.array([slots, positions], np.int32)
        if not is_first:
            self.follow(states, _singles(own_slots, at))
            states = self._states
        return self._draw(states, _singles(own_slots, at + 1))

    @abstractmethod
    def _take(self, states: States, rows: list[int]) -> States: ...

    @abstractmethod
    def _predict(self, states: States, rows: StepRows) -> States:
        """Runs the MTP layer, and returns its output for the wanted rows."""

    @abstractmethod
    def _draw(self, states: States, rows: StepRows) -> list[int]:
        """Samples with each slot's own settings, and appends the tokens to the slots' histories."""


def _singles(slots: Integers, positions: Integers) -> StepRows:
    return StepRows(positions, slots, np.arange(len(slots), dtype=np.int32), positions, np.ones_like(slots))
