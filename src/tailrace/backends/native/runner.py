"""Runs steps of a loaded target: its plan, then logits and sampling a tile of rows at a time."""

import time

import numpy as np

from tailrace.backends.interface import NO_TOKEN, OpProfile, Step, StepResult, TokenScore
from tailrace.backends.native.meter import Meter, describe
from tailrace.backends.native.sampler import Sampler
from tailrace.backends.sizing import Sizes
from tailrace.backends.slots import SlotTable
from tailrace.models.target import Target
from tailrace.ops.cpu import BLOCK_SIZE, CpuDevice, Plan
from tailrace.ops.cpu.device import reserve

# Enough rows that reading the head's weights once for each tile costs little beside the arithmetic.
LOGITS_TILE_ROWS = 48


class Runner:
    def __init__(self, device: CpuDevice, model: Target, sizes: Sizes, slots: int, kv_dtype: str) -> None:
        cache = device.kv_cache(model.cache_shape, kv_dtype, sizes.block_count)
        self.forward = Plan.of_step(
            device, lambda ops: model.forward(ops, model.embed(ops)), cache, sizes.max_num_tokens
        )
        self.logits = Plan.of_rows(device, model.logits, model.hidden_size, LOGITS_TILE_ROWS)
        self._table = SlotTable(
            reserve(slots, sizes.max_seq_len, np.int32),
            reserve(slots, -(-sizes.max_seq_len // BLOCK_SIZE), np.int32),
        )
        self._sampler = Sampler(device, self._table.tokens, model.vocab_size)
        position_bytes = (
            device.block_bytes(model.cache_shape, kv_dtype) / BLOCK_SIZE / model.cache_shape.layers
        )
        self.meter = Meter(self.forward.nodes, self.logits.nodes, position_bytes)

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

        entries: dict[str, OpProfile] = {}
        for (node, work), time_taken in zip(self.meter.work_by_node().items(), seconds, strict=True):
            entry = entries.setdefault(describe(node), OpProfile(describe(node)))
            entry.calls += 1
            entry.seconds += time_taken
            entry.work += work - before[node]
        return [*entries.values(), OpProfile("sampling and set-up", 1, elapsed - sum(seconds))]

    def run(self, step: Step) -> StepResult:
        for admission in step.admissions:
            self._sampler.admit(admission)
        batch, predictions = self._table.apply(step)
        hidden = self.forward.run_step(batch)
        self.meter.record(step, len(hidden))

        tokens: list[int] = []
        scores: dict[int, TokenScore] = {}
        for start in range(0, len(hidden), LOGITS_TILE_ROWS):
            tile = slice(start, start + LOGITS_TILE_ROWS)
            logits = self.logits.run_rows(hidden[tile])
            tile_tokens, tile_scores = self._sampler.sample(
                logits, predictions.slots[tile], predictions.positions[tile]
            )
            tokens += tile_tokens
            scores.update((start + row, score) for row, score in tile_scores.items())

        prompt_scores: list[list[TokenScore] | None] = []
        next_row = len(step.sampled)
        for _, first, end in step.scored:
            rows = range(next_row, next_row + end - first)
            failed = any(tokens[row] == NO_TOKEN for row in rows)
            prompt_scores.append(None if failed else [scores.pop(row) for row in rows])
            next_row = rows.stop
        return StepResult(tokens[: len(step.sampled)], scores, prompt_scores)
