"""The op interface in terms of native ops, and the way to run them one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tailrace.ops.cpu import _native
from tailrace.ops.cpu.device import CpuDevice
from tailrace.ops.cpu.store import CpuMatrix
from tailrace.ops.interface import Batch, Floats, Tensor


class CpuOps(ABC):
    """Names the native op behind each call. A subclass runs it at once, or records it."""

    def __init__(self, cache: _native.KvCache | None) -> None:
        self._cache = cache

    @abstractmethod
    def _apply(self, op: str, width: int, *inputs: Tensor, **settings: Any) -> Tensor: ...

    @abstractmethod
    def _width(self, x: Tensor) -> int: ...

    @abstractmethod
    def _columns(self, x: Tensor, start: int, stop: int) -> Tensor: ...

    def embedding(self, table: CpuMatrix) -> Tensor:
        return self._apply("embedding", table.inputs, table=table.parts[0])

    def linear(self, x: Tensor, matrix: CpuMatrix) -> Tensor:
        return self._apply("linear", matrix.outputs, x, matrix=matrix)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._apply("add", self._width(a), a, b)

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        if sum(widths) != self._width(x):
            raise ValueError(f"split: {list(widths)} do not add up to {self._width(x)} columns")
        return [self._columns(x, start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]

    def rms_norm(self, x: Tensor, weight: Floats, epsilon: float) -> Tensor:
        return self._apply("rms_norm", self._width(x), x, norm=weight, epsilon=epsilon)

    def rotary_angles(self, frequencies: Floats, scale: float) -> Tensor:
        return self._apply("rotary_angles", 2 * len(frequencies), frequencies=frequencies, scale=scale)

    def rope(self, x: Tensor, angles: Tensor) -> Tensor:
        return self._apply("rope", self._width(x), x, angles)

    def paged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, layer: int, scale: float, window: int | None = None
    ) -> Tensor:
        settings = {"cache": self._cache, "layer": layer, "scale": scale, "window": window or 0}
        return self._apply("paged_attention", self._width(q), q, k, v, **settings)


class EagerOps(CpuOps):
    """Runs each op on the caller's float32 arrays, without copying them.

    Only ops that read ids, positions or the cache need `batch` and `cache`.
    """

    def __init__(
        self, device: CpuDevice, batch: Batch | None = None, cache: _native.KvCache | None = None
    ) -> None:
        super().__init__(cache)
        self._device = device
        self._batch = batch

    def _apply(self, op: str, width: int, *inputs: Floats, **settings: Any) -> Floats:
        if inputs:
            rows = len(inputs[0])
        elif self._batch is not None:
            rows = len(self._batch.ids)
        else:
            raise ValueError(f"{op} needs a batch")
        y = np.empty((rows, width), np.float32)
        segment = _native.Segment(self._device.native)
        getattr(segment, op)(_native.Rows.tokens, y, *inputs, **settings)
        segment.run(rows, 0, *(self._batch or ()))
        return y

    def _width(self, x: Floats) -> int:
        return int(x.shape[1])

    def _columns(self, x: Floats, start: int, stop: int) -> Floats:
        return x[:, start:stop]
