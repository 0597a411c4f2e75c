"""The memory of each cache group on the GPU. See `ops.caches`."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace.ops.caches import CacheLayout, CacheSpec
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
    """Each group has one block more than is asked for, which takes padding rows."""

    def __init__(
        self, device: CudaDevice, layout: CacheLayout, dtype: torch.dtype, block_counts: Sequence[int]
    ) -> None:
        self._device = device
        self.spare_blocks = list(block_counts)
        self.kv: list[KvCache] = []
        self.rows: dict[str, Tensor] = {}
        self.states: dict[str, Tensor] = {}
        self._parts: list[list[Tensor]] = []  # All of each group's memory, with the block as the first axis.
        for group, count in zip(layout.groups.values(), block_counts, strict=True):
            self.kv.append(kv := KvCache(device, layout.shape_of(group), dtype, count))
            for owner, shape in group.rows.items():
                rows = (count + 1) * shape.rows_in(BLOCK_SIZE)
                self.rows[owner] = device.empty(rows, shape.width, dtype=dtype)
            for owner, size in group.states.items():
                self.states[owner] = device.empty(count + 1, size, dtype=torch.float32)
            owned = [*(self.rows[each] for each in group.rows), *(self.states[each] for each in group.states)]
            self._parts.append(kv.by_block + [each.view(count + 1, -1) for each in owned])

    @staticmethod
    def block_bytes(layout: CacheLayout, dtype: torch.dtype) -> dict[CacheSpec, int]:
        return {
            spec: KvCache.block_bytes(layout.shape_of(group), dtype)
            + group.row_numbers(BLOCK_SIZE) * dtype.itemsize
            + group.state_bytes
            for spec, group in layout.groups.items()
        }

    def copy_blocks(self, copies: Iterable[tuple[int, int, int]]) -> None:
        """Each is (cache group, from, to)."""
        for group, source, target in copies:
            for part in self._parts[group]:
                part[target].copy_(part[source])

    def read_blocks(self, group: int, blocks: Sequence[int]) -> bytes:
        """Waits for the steps that are queued."""
        ids = self._device.upload(np.array(blocks, np.int64))
        parts = [each.view(torch.uint8).index_select(0, ids).flatten(1) for each in self._parts[group]]
        return self._device.download([torch.cat(parts, 1)]).wait()[0].tobytes() if parts else b""

    def write_blocks(self, group: int, blocks: Sequence[int], data: bytes) -> None:
        """Takes what `read_blocks` gave for as many blocks of the same layout."""
        if not (parts := [each.view(torch.uint8) for each in self._parts[group]]):
            return
        ids = self._device.upload(np.array(blocks, np.int64))
        rows = self._device.upload(np.frombuffer(bytearray(data), np.uint8)).view(len(blocks), -1)
        widths = [each[0].numel() for each in parts]
        for part, values in zip(parts, torch.split(rows, widths, 1), strict=True):
            part.index_copy_(0, ids, values.reshape(-1, *part.shape[1:]))
