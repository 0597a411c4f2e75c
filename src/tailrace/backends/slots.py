"""A step as rows, and the running sequences as arrays that each step's changes keep up to date."""

from typing import NamedTuple

import numpy as np

from tailrace.backends.interface import Step
from tailrace.ops.interface import Batch, Integers


class StepRows(NamedTuple):
    positions: Integers
    slots: Integers
    wanted: Integers
    """The rows that give logits: the sampled chunks' first, then the scored ones."""
    starts: Integers
    """This and `counts` are by chunk."""
    counts: Integers

    def all_wanted(self) -> "StepRows":
        return self._replace(wanted=np.arange(len(self.slots), dtype=np.int32))


def lay_out(step: Step) -> StepRows:
    chunk_slots, starts, counts = np.array([step.slots, step.starts, step.counts], np.int32)
    end_rows = counts.cumsum(dtype=np.int32)
    row_minus_position = end_rows - counts - starts
    slots = chunk_slots.repeat(counts)
    positions = np.arange(len(slots), dtype=np.int32) - row_minus_position.repeat(counts)

    wanted = end_rows[step.sampled] - 1
    if drafted := len(step.drafts):
        wanted = np.concatenate([np.arange(end_rows[drafted - 1]), wanted[drafted:]], dtype=np.int32)
    if step.scored:
        # A token is scored by the row before it.
        scoring = [
            np.arange(first - 1, end - 1) + row_minus_position[chunk] for chunk, first, end in step.scored
        ]
        wanted = np.concatenate([wanted, *scoring], dtype=np.int32)
    return StepRows(positions, slots, wanted, starts, counts)


def placed(masks: dict[int, bytes], step: Step) -> list[tuple[int, bytes, int]]:
    """Each slot and its masks, with the position that the first is for if there can be several."""
    starts = dict(zip(step.slots[: len(step.drafts)], step.starts, strict=False))
    return [(slot, mask, starts.get(slot, 0) + 1) for slot, mask in masks.items()]


class SlotTable:
    def __init__(self, tokens: Integers, block_tables: Integers) -> None:
        self.tokens = tokens
        """[slot, position]"""
        self.block_tables = block_tables
        """[cache group, slot, block]"""

    def apply(self, step: Step, rows: StepRows) -> Batch:
        for admission in step.admissions:
            self.tokens[admission.slot, : len(admission.tokens)] = admission.tokens
        for group, slot, first, blocks in step.new_blocks:
            self.block_tables[group, slot, first : first + len(blocks)] = blocks
        for slot, start, drafts in zip(step.slots, step.starts, step.drafts, strict=False):
            self.tokens[slot, start + 1 : start + 1 + len(drafts)] = drafts
        return self.batch_of(rows)

    def batch_of(self, rows: StepRows) -> Batch:
        ids = self.tokens[rows.slots, rows.positions]
        return Batch(ids, rows.positions, rows.slots, rows.wanted, self.block_tables, history=self.tokens)
