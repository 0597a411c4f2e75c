"""The memory of a `CacheLayout`. It is reserved, and backed only where blocks are used."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace.ops.caches import CacheLayout
from tailrace.ops.cpu.device import BLOCK_SIZE, KV_FORMATS, CpuDevice, reserve
from tailrace.ops.interface import CacheShape


class CpuCache:
    def __init__(self, layout: CacheLayout, dtype: str, blocks: int, recent_blocks: int = 0) -> None:
        self._layout, self._format = layout, KV_FORMATS[dtype]
        self._whole, self._windowed = (
            CpuDevice.kv_cache(shape, dtype, count) if shape.layers else None
            for shape, count in ((layout.whole_shape, blocks), (layout.windowed_shape, recent_blocks))
        )
        self._owned = {
            owner: reserve(blocks, shape.rows_in(BLOCK_SIZE) * shape.width, dtype).view(np.uint8)
            for owner, shape in layout.rows.items()
        } | {owner: reserve(recent_blocks, 4 * size, np.uint8) for owner, size in layout.states.items()}

    @staticmethod
    def block_bytes(layout: CacheLayout, dtype: str) -> tuple[int, int]:
        """Of the whole pool, and of the windowed layers."""

        def of_layers(shape: CacheShape) -> int:
            return CpuDevice.block_bytes(shape, dtype) if shape.layers else 0

        rows = layout.row_numbers(BLOCK_SIZE) * np.dtype(dtype).itemsize
        return of_layers(layout.whole_shape) + rows, of_layers(layout.windowed_shape)

    def copy_blocks(self, whole: Iterable[tuple[int, int]], recent: Iterable[tuple[int, int]]) -> None:
        """Each is (from, to)."""
        pools = (whole, self._whole, self._layout.rows), (recent, self._windowed, self._layout.states)
        for copies, kv, owners in pools:
            for source, target in copies:
                if kv is not None:
                    kv.copy_block(source, target)
                for owner in owners:
                    self._owned[owner][target] = self._owned[owner][source]

    def read_blocks(self, is_recent: bool, blocks: Sequence[int]) -> bytes:
        parts = self._parts(is_recent)
        return b"".join(part[block].data for block in blocks for part in parts)

    def write_blocks(self, is_recent: bool, blocks: Sequence[int], data: bytes) -> None:
        """What `read_blocks` gave for as many blocks of the same layout."""
        rows, start = np.frombuffer(data, np.uint8).reshape(len(blocks), -1), 0
        for part in self._parts(is_recent):
            part[list(blocks)] = rows[:, start : start + part.shape[1]]
            start += part.shape[1]

    def _parts(self, is_recent: bool) -> list[NDArray[np.uint8]]:
        """All of a pool's memory. Each has a row for each block."""
        kv, owners = (self._windowed, self._layout.states) if is_recent else (self._whole, self._layout.rows)
        return ([] if kv is None else [kv.memory()]) + [self._owned[owner] for owner in owners]

    def of_layer(self, layer: int) -> dict[str, Any]:
        """This and `of_owner` are settings of the native op."""
        is_recent, index = self._layout.place_of(layer)
        return {"cache": self._windowed if is_recent else self._whole, "layer": index, "is_recent": is_recent}

    def of_owner(self, owner: str) -> dict[str, Any]:
        return {"blocks": self._owned[owner]} | (
            {"format": self._format} if owner in self._layout.rows else {}
        )
