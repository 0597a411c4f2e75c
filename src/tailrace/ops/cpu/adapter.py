"""An adapter's weights for the CPU kernels."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from tailrace.ops.cpu import _native
from tailrace.ops.cpu.device import CpuDevice
from tailrace.ops.cpu.store import CpuMatrix
from tailrace.ops.interface import StackedUpdate

CpuAdapter = _native.Adapter


def load_adapter(
    device: CpuDevice, matrices: Iterable[tuple[CpuMatrix, Sequence[StackedUpdate]]]
) -> CpuAdapter:
    """In float32, whatever the base's format. Safe beside a step."""
    adapter, downs = CpuAdapter(), []
    for matrix, updates in matrices:
        start = 0
        for part in matrix.parts:  # Each holds whole modules.
            end = start + part.outputs * (1 + matrix.gated)
            if own := [each for each in updates if start <= each.first_row < end]:
                downs.append(_stacked_down(device, own))
                ranks = accumulate((len(each.down) for each in own), initial=0)
                up = [(each.first_row - start, rank, each.up) for each, rank in zip(own, ranks, strict=False)]
                adapter.add(part, downs[-1], up)
            start = end
    _native.load_matrices(device.native, downs)
    return adapter


def _stacked_down(device: CpuDevice, updates: Sequence[StackedUpdate]) -> _native.Matrix:
    format = _native.Format.float32
    sources = [
        _native.Source(_native.InputFile(each.down.view(np.uint8)), 0, format, len(each.down), 0)
        for each in updates
    ]
    return _native.Matrix(device.native, format, sources, updates[0].down.shape[1], False, None)
