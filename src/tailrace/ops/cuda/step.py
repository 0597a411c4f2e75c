"""What kernels read of a step. Its addresses are fixed, so a graph serves any step of its shape."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.ops.cuda.cache import BLOCK_SIZE
from tailrace.ops.cuda.device import CudaDevice
from tailrace.ops.cuda.launch import ceil_div
from tailrace.ops.interface import Integers


class StepShape(NamedTuple):
    """All that a step's launches depend on."""

    tokens: int
    wanted: int
    singles: int = 0
    """The first rows, each alone in its chunk. Their attention is split over the KV."""
    tiles: int = 0
    """The runs of rows that the rest are cut into for attention."""
    chunks: int = 0
    """The chunks after the singles."""
    reach: int = 0
    """No position is this high. 0 stands for the context."""
    adapter_tiles: int = 0
    """0 if no row has an adapter."""


class StepTables:
    def __init__(
        self, device: CudaDevice, slots: int, context: int, max_rows: int, max_singles: int, tile_tokens: int
    ) -> None:
        self.context = context
        self.max_singles = max_singles
        self.spare_slot = slots
        """Padding rows are all its position 0, so they write the same values to the same place."""
        self.block_tables = device.zeros(slots + 1, ceil_div(context, BLOCK_SIZE), dtype=torch.int32)
        """Of the first cache group."""
        self._tables_by_group = {0: self.block_tables}
        self.tile_tokens = tile_tokens
        self._device = device
        self._rows = device.zeros(7, ceil_div(max_rows, 16) * 16, dtype=torch.int32)
        self.positions, self.slots, self.wanted, self.tile_starts, self.tile_counts = self._rows[:5]
        self.chunk_starts, self.chunk_counts = self._rows[5:]

    def block_tables_of(self, cache_group: int) -> Tensor:
        if cache_group not in self._tables_by_group:
            self._tables_by_group[cache_group] = torch.zeros_like(self.block_tables)
        return self._tables_by_group[cache_group]

    @cached_property
    def history(self) -> Tensor:
        """[slot, position]. Attention alone never needs it."""
        return self._device.zeros(self.spare_slot + 1, self.context, dtype=torch.int32)

    def write(
        self, positions: Integers, slots: Integers, wanted: Integers, counts: Integers, padded: int = 0
    ) -> StepShape:
        """`counts` is the rows of each chunk. A step of singles alone may be `padded` to that many rows."""
        tokens = len(positions)
        rows = np.zeros((7, padded or tokens), np.int32)
        rows[0, :tokens], rows[1, :tokens], rows[2, : len(wanted)] = positions, slots, wanted
        if padded:
            rows[1, tokens:] = self.spare_slot
            rows[5], rows[6] = np.arange(padded), 1
            shape = StepShape(padded, padded, padded)
        else:
            singles = min(tokens if len(counts) == tokens else int((counts > 1).argmax()), self.max_singles)
            tiles = self._cut(singles, counts[singles:], positions)
            rows[3:5, : tiles.shape[1]] = tiles
            rows[5:, : len(counts)] = counts.cumsum() - counts, counts
            reach = int(positions.max()) + 1
            shape = StepShape(tokens, len(wanted), singles, tiles.shape[1], len(counts) - singles, reach)
        self._rows[:, : rows.shape[1]].copy_(self._device.upload(rows))
        return shape

    def _cut(self, first_row: int, counts: Integers, positions: Integers) -> Integers:
        """[first rows | lengths], with the most work first, so that no long tile starts last."""
        ends = first_row + counts.cumsum()
        tiles = -(-counts // self.tile_tokens)
        index = np.arange(tiles.sum()) - (tiles.cumsum() - tiles).repeat(tiles)
        starts = (ends - counts).repeat(tiles) + index * self.tile_tokens
        lengths = np.minimum(ends.repeat(tiles) - starts, self.tile_tokens)
        return np.array([starts, lengths], np.int32)[:, np.argsort(-positions[starts])]
