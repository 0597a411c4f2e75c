"""The running sequences as arrays, kept up to date from each step's changes."""

from typing import NamedTuple

import numpy as np

from tailrace.backends.interface import Step
from tailrace.ops.interface import Batch, Integers


class Predictions(NamedTuple):
    """For each of a batch's wanted rows, the token that its logits are about.

    The sampled chunks' rows come first, then the scored ones.
    """

    slots: Integers
    positions: Integers


class SlotTable:
    def __init__(self, tokens: Integers, block_tables: Integers) -> None:
        """Both are indexed by slot, then by position or by block."""
        self.tokens = tokens
        self.block_tables = block_tables

    def apply(self, step: Step) -> tuple[Batch, Predictions]:
        for admission in step.admissions:
            self.tokens[admission.slot, : len(admission.tokens)] = admission.tokens
        for slot, first, blocks in step.new_blocks:
            self.block_tables[slot, first : first + len(blocks)] = blocks

        chunk_slots, starts, counts = np.array([step.slots, step.starts, step.counts], np.int32)
        end_rows = counts.cumsum(dtype=np.int32)
        row_minus_position = end_rows - counts - starts
        slots = chunk_slots.repeat(counts)
        positions = np.arange(len(slots), dtype=np.int32) - row_minus_position.repeat(counts)

        wanted = end_rows[step.sampled] - 1
        if step.scored:
            # A token is scored by the row before it.
            scoring = [
                np.arange(first - 1, end - 1) + row_minus_position[chunk] for chunk, first, end in step.scored
            ]
            wanted = np.concatenate([wanted, *scoring], dtype=np.int32)
        batch = Batch(self.tokens[slots, positions], positions, slots, wanted, self.block_tables)
        return batch, Predictions(slots[wanted], positions[wanted] + 1)
