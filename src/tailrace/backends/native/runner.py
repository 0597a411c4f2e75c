"""Runs steps of a loaded target: its plan, then logits and sampling a tile of rows at a time."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tailrace.backends.adapters import SlotAdapters
from tailrace.backends.interface import OpProfile, Step, StepResult, TokenScore, Work
from tailrace.backends.meter import Meter
from tailrace.backends.native.loading import Loaded
from tailrace.backends.native.predictor import CpuPredictor
from tailrace.backends.native.sampler import Sampler
from tailrace.backends.pictures import Pictures
from tailrace.backends.scores import result_of
from tailrace.backends.slots import SlotTable, StepRows, lay_out
from tailrace.models.target import Target
from tailrace.ops.cpu import BLOCK_SIZE, Plan
from tailrace.ops.cpu.device import reserve
from tailrace.ops.cpu.store import CpuMatrix
from tailrace.ops.interface import FLOAT_FORMATS, Floats, Integers

if TYPE_CHECKING:
    from tailrace.ops.links import Links

# Enough rows that reading the head's weights once for each tile costs little beside the arithmetic.
LOGITS_TILE_ROWS = 48


class Runner:
    def __init__(
        self, loaded: Loaded[Target], slots: int, pictures: Pictures, links: "Links | None" = None
    ) -> None:
        self.pictures = pictures
        device, model, (forward, logits, predict, predicted_logits), cache, kv_dtype, info, _ = loaded
        self.device, self.adaptable, self._adapters = device, loaded.adaptable, SlotAdapters()
        assert logits is not None
        self.cache = cache
        self.forward = Plan(device, forward, info.max_num_tokens, cache, links)
        self.logits = Plan(device, logits, LOGITS_TILE_ROWS, links=links)
        groups = len(info.cache_groups)
        tables = reserve(groups * slots, -(-info.max_seq_len // BLOCK_SIZE), np.int32)
        self._table = SlotTable(reserve(slots, info.max_seq_len, np.int32), tables.reshape(groups, slots, -1))
        self.sampler = Sampler(device, self._table.tokens, model.vocab_size)
        self.predictor = None
        if predict and predicted_logits:
            plans = (
                Plan(device, predict, info.max_num_tokens, cache),
                Plan(device, predicted_logits, LOGITS_TILE_ROWS),
            )
            self.predictor = CpuPredictor(*plans, self._table, self.sampler)
        layer = model.cache_shape._replace(layers=1)
        position_bytes = device.block_bytes(layer, kv_dtype) / BLOCK_SIZE
        number_bytes = np.dtype(kv_dtype).itemsize
        self.meter = Meter(self.forward.nodes, self.logits.nodes, position_bytes, _work_per_row, number_bytes)

    def profile(self, step: Step) -> list[OpProfile]:
        plans = self.forward, self.logits
        timers = [np.zeros(len(plan.nodes)) for plan in plans]
        self.forward.seconds, self.logits.seconds = timers
        before, began = self.meter.work_by_node(), time.perf_counter()
        try:
            self.run(step)
        finally:
            self.forward.seconds = self.logits.seconds = None
        elapsed, seconds = time.perf_counter() - began, np.concatenate(timers).tolist()
        return self.meter.profile(before, seconds, elapsed)

    def run(self, step: Step) -> StepResult:
        return self.start(step)()

    def start(self, step: Step) -> Callable[[], StepResult]:
        """Runs the model. Returns the function that makes the logits and samples them."""
        for admission in step.admissions:
            self.sampler.admit(admission)
        self.cache.copy_blocks(step.copies)
        rows = lay_out(step)
        if self.forward.given is not None and (given := self.pictures.given(step)) is not None:
            self.forward.given[: len(given)] = given
        batch = self._table.apply(step, rows.all_wanted() if self.predictor else rows)
        hidden = self.forward.run_step(batch, *self._adapters.of_step(step))
        self.meter.record(rows)
        return partial(self._finish, step, hidden, rows)

    def _finish(self, step: Step, hidden: Floats, rows: StepRows) -> StepResult:
        places = rows.slots[rows.wanted], rows.positions[rows.wanted] + 1
        if self.predictor is None:
            return self._sample(step, hidden, *places)
        result = self._sample(step, hidden[rows.wanted], *places)
        self.predictor.follow(hidden, rows)
        return result

    def _sample(self, step: Step, hidden: Floats, slots: Integers, positions: Integers) -> StepResult:
        tokens: list[int] = []
        scores: dict[int, TokenScore] = {}
        for start in range(0, len(hidden), LOGITS_TILE_ROWS):
            tile = slice(start, start + LOGITS_TILE_ROWS)
            logits = self.logits.run_rows(hidden[tile])
            tile_tokens, tile_scores = self.sampler.sample(logits, slots[tile], positions[tile])
            tokens += tile_tokens
            scores.update((start + row, score) for row, score in tile_scores.items())
        return result_of(step, tokens, scores)


def _work_per_row(matrix: CpuMatrix) -> Work:
    work = Work()
    for part, name in zip(matrix.parts, matrix.formats, strict=True):
        ops = 2 * part.inputs * part.outputs * (1 + matrix.gated)
        work += Work(part.bytes, *((ops, 0) if name in FLOAT_FORMATS else (0, ops)))
    return work
