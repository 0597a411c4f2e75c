"""The prediction layer on the CPU."""

import numpy as np

from tailrace.backends.native.sampler import Sampler
from tailrace.backends.prediction import LayerPredictor
from tailrace.backends.slots import SlotTable, StepRows
from tailrace.ops.cpu import Plan
from tailrace.ops.interface import Floats


class CpuPredictor(LayerPredictor):
    def __init__(self, layer: Plan, logits: Plan, table: SlotTable, sampler: Sampler) -> None:
        self._layer, self._logits, self._table, self._sampler = layer, logits, table, sampler

    def _predict(self, states: Floats, rows: StepRows) -> Floats:
        assert self._layer.given is not None
        self._layer.given[: len(states)] = states
        # Nothing follows a prompt that fills the context.
        following = np.minimum(rows.positions + 1, self._table.tokens.shape[1] - 1)
        batch = self._table.batch_of(rows)._replace(ids=self._table.tokens[rows.slots, following])
        return self._layer.run_step(batch)

    def _draw(self, states: Floats, rows: StepRows) -> list[int]:
        tokens = []
        for start in range(0, len(states), self._logits.max_rows):
            tile = slice(start, start + self._logits.max_rows)
            logits = self._logits.run_rows(states[tile])
            tokens += self._sampler.sample(logits, rows.slots[tile], rows.positions[tile] + 1)[0]
        return tokens
