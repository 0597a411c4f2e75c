"""The launches that choose the positions of sparse attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace.ops.cuda.attention import SPLIT_PROGRAMS
from tailrace.ops.cuda.device import CudaDevice
from tailrace.ops.cuda.kernels import indexer
from tailrace.ops.cuda.launch import Launch, ceil_div, power_of_two, strided
from tailrace.ops.cuda.row_attention import store_rows
from tailrace.ops.cuda.step import StepShape, StepTables
from tailrace.ops.graph import Node

# Of 12 bytes each. A step that has more takes its rows in turns.
MOST_SCORES = 2**25
KEY_TILE_BYTES = 2**15


class Indexer:
    """Owns the scratch that the `choose_positions` nodes share."""

    def __init__(self, device: CudaDevice, tables: StepTables, nodes: Sequence[Node], max_rows: int) -> None:
        self._device, self._tables = device, tables
        pitch = max((_pitch(tables.context, node.settings["group"]) for node in nodes), default=0)
        size = max(tables.tile_tokens * pitch, min(max_rows * pitch, MOST_SCORES))
        self._scores, self._keys = (device.empty(size, dtype=dtype) for dtype in (torch.float32, torch.int64))

    def launches(
        self, y: Tensor, inputs: list[Tensor], cache: Tensor, shape: StepShape, group: int
    ) -> list[Launch]:
        tables, (q, key), weights = self._tables, inputs[:2], inputs[2] if len(inputs) > 2 else None
        kept, pitch = y.shape[1] // group, _pitch(shape.reach or tables.context, group)
        heads, width = q.shape[1] // key.shape[1], key.shape[1]
        padded = [max(16, power_of_two(size)) for size in (heads, width)]
        tile = 16 if q.dtype == torch.float32 else min(128, KEY_TILE_BYTES // (2 * padded[1]))

        launches = [store_rows(tables, cache, key, shape.tokens, group)]
        for starts, counts, items, item_rows in (
            (tables.chunk_starts, tables.chunk_counts, shape.singles, 1),
            (tables.tile_starts, tables.tile_counts, shape.tiles, tables.tile_tokens),
        ):
            at_once = len(self._scores) // (item_rows * pitch)
            for first in range(0, items, at_once):
                count = min(at_once, items - first)
                lanes = min(
                    ceil_div(pitch, tile), ceil_div(SPLIT_PROGRAMS * self._device.multiprocessors, count)
                )
                where = (self._scores, pitch, starts, counts, first, item_rows, tables.positions)
                score = Launch(
                    indexer.score_groups,
                    (count, lanes),
                    *(*where, tables.slots, *strided(tables.block_tables, q, weights), cache),
                    *(kept, group, heads, width, *padded, tile),
                    num_stages=2,
                )
                arguments = (*where, self._keys, *strided(y), kept, group, power_of_two(kept))
                launches += [score, Launch(indexer.keep_best, (count, item_rows), *arguments, num_warps=16)]
        return launches


def _pitch(positions: int, group: int) -> int:
    """Always a multiple of 16, or a kernel would be compiled again for it."""
    return ceil_div(positions, 16 * group) * 16
