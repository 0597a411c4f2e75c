"""Weights for the CPU kernels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tailrace.checkpoint import TensorRef
from tailrace.errors import CheckpointError
from tailrace.ops.cpu import _native
from tailrace.ops.cpu.device import CpuDevice
from tailrace.ops.interface import Floats


class CpuStore:
    """Matrices are only described until `load`, so that a bad checkpoint fails before any is read.

    With no `dtype`, each matrix keeps the precision that it is stored in.
    """

    def __init__(self, device: CpuDevice, dtype: str | None = None) -> None:
        self._device = device
        self._dtype = dtype
        self._files: dict[Path, _native.InputFile] = {}
        self._unloaded: list[_native.Matrix] = []
        self.bytes_by_dtype: dict[str, int] = {}

    def matrix(
        self, parts: Sequence[TensorRef], bias: Floats | None = None, *, gated: bool = False
    ) -> _native.Matrix:
        stored = {part.dtype for part in parts}
        dtype = self._dtype or (stored.pop() if len(stored) == 1 else "float32")
        sources = [self._source(part) for part in parts]
        matrix = _native.Matrix(
            self._device.native, _native.Format[dtype], sources, parts[0].shape[1], gated, bias
        )
        self._unloaded.append(matrix)
        self.bytes_by_dtype[dtype] = self.bytes_by_dtype.get(dtype, 0) + matrix.bytes
        return matrix

    def vector(self, values: Floats) -> Floats:
        return np.ascontiguousarray(values, np.float32)

    def load(self) -> None:
        """Reads and packs every matrix in one native call, on all threads and without the GIL."""
        try:
            _native.load_matrices(self._device.native, self._unloaded)
        except RuntimeError as error:
            raise CheckpointError(f"Cannot load the weights: {error}.") from None
        self._unloaded.clear()
        self._files.clear()

    def _source(self, part: TensorRef) -> _native.Source:
        if part.path not in self._files:
            self._files[part.path] = _native.InputFile(str(part.path))
        return _native.Source(self._files[part.path], part.offset, _native.Format[part.dtype], part.shape[0])
