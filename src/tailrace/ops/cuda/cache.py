"""The two pools on the card. See `ops.caches`."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from tailrace.ops.caches import CacheLayout
from tailrace.ops.cuda.device import CudaDevice
from tailrace.ops.cuda.kernels.common import KV_BLOCK
from tailrace.ops.interface import CacheShape

BLOCK_SIZE: int = KV_BLOCK.value
FP8 = torch.float8_e4m3fn


class KvCache:
    """FP8 has a scale for each token of each head. One block more than `blocks` takes padding rows."""

    def __init__(self, device: CudaDevice, shape: CacheShape, dtype: torch.dtype, blocks: int) -> None:
        self.shape = shape
        rows = (shape.layers, 2, blocks + 1, shape.heads, BLOCK_SIZE)
        stored = device.empty(*rows, shape.head_dim, dtype=dtype)
        scales = device.empty(*rows, dtype=torch.float32) if dtype == FP8 else None
        self.layers: list[tuple[Tensor | None, ...]] = [
            (*stored[layer], *((None, None) if scales is None else scales[layer]))
            for layer in range(shape.layers)
        ]
        """Keys, values, and the scales of each."""
        self.by_block = [each.movedim(2, 0) for each in (stored, scales) if each is not None and shape.layers]

    @staticmethod
    def block_bytes(shape: CacheShape, dtype: torch.dtype) -> int:
        head_bytes = shape.head_dim * dtype.itemsize + 4 * (dtype == FP8)
        return shape.layers * 2 * shape.heads * BLOCK_SIZE * head_bytes


class Pools:
    """Each has one block more than is asked for, which takes padding rows."""

    def __init__(
        self, device: CudaDevice, layout: CacheLayout, dtype: torch.dtype, blocks: int, recent_blocks: int
    ) -> None:
        self._device = device
        self.spare_block, self.spare_recent_block = blocks, recent_blocks
        self.whole = KvCache(device, layout.whole_shape, dtype, blocks)
        self.windowed = KvCache(device, layout.windowed_shape, dtype, recent_blocks)
        self.rows = {
            owner: device.empty((blocks + 1) * shape.rows_in(BLOCK_SIZE), shape.width, dtype=dtype)
            for owner, shape in layout.rows.items()
        }
        self.states = {
            owner: device.empty(recent_blocks + 1, size, dtype=torch.float32)
            for owner, size in layout.states.items()
        }

    def copy_blocks(self, whole: Iterable[tuple[int, int]], recent: Iterable[tuple[int, int]]) -> None:
        """Each is (from, to)."""
        for copies, is_recent in (whole, False), (recent, True):
            for (source, target), tensor in product(copies, self._parts(is_recent)):
                tensor[target].copy_(tensor[source])

    def read_blocks(self, is_recent: bool, blocks: Sequence[int]) -> bytes:
        """Waits for the steps that are queued."""
        ids = self._device.upload(np.array(blocks, np.int64))
        parts = [each.view(torch.uint8).index_select(0, ids).flatten(1) for each in self._parts(is_recent)]
        return self._device.download([torch.cat(parts, 1)]).wait()[0].tobytes()

    def write_blocks(self, is_recent: bool, blocks: Sequence[int], data: bytes) -> None:
        """What `read_blocks` gave for as many blocks of the same layout."""
        ids = self._device.upload(np.array(blocks, np.int64))
        rows = self._device.upload(np.frombuffer(bytearray(data), np.uint8)).view(len(blocks), -1)
        parts = [each.view(torch.uint8) for each in self._parts(is_recent)]
        for part, values in zip(
            parts, torch.split(rows, [each[0].numel() for each in parts], 1), strict=True
        ):
            part.index_copy_(0, ids, values.reshape(-1, *part.shape[1:]))

    def _parts(self, is_recent: bool) -> list[Tensor]:
        """All of a pool's memory, with the block as each one's first axis."""
        if is_recent:
            return [*self.windowed.by_block, *self.states.values()]
        return self.whole.by_block + [each.view(self.spare_block + 1, -1) for each in self.rows.values()]

    @staticmethod
    def whole_block_bytes(layout: CacheLayout, dtype: torch.dtype) -> int:
        return (
            KvCache.block_bytes(layout.whole_shape, dtype) + layout.row_numbers(BLOCK_SIZE) * dtype.itemsize
        )
