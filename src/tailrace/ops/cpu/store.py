"""Weights for the CPU kernels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from tailrace.checkpoint import TensorRef
from tailrace.errors import CheckpointError, ConfigError
from tailrace.ops.cpu import _native
from tailrace.ops.cpu.device import CpuDevice
from tailrace.ops.interface import FLOAT_FORMATS, Floats


@dataclass(frozen=True)
class CpuMatrix:
    """Parts whose outputs lie side by side. There are several only if their formats differ."""

    parts: list[_native.Matrix]
    formats: list[str]
    gated: bool

    @property
    def inputs(self) -> int:
        return self.parts[0].inputs

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)


class CpuStore:
    """Matrices are only described until `load`, so that a bad checkpoint fails before any is read.

    With no `format`, each matrix keeps the one that it is stored in.
    """

    def __init__(self, device: CpuDevice, format: str | None = None) -> None:
        self._device = device
        self._format = format
        self._files: dict[Path, _native.InputFile] = {}
        self._unloaded: list[_native.Matrix] = []
        self.bytes_by_format: Counter[str] = Counter()
        self.parameters = 0

    def matrix(
        self, parts: Sequence[TensorRef], bias: Floats | None = None, *, gated: bool = False
    ) -> CpuMatrix:
        runs = [(name, list(run)) for name, run in groupby(parts, self._format_of)]
        if gated and len(runs) > 1:  # A panel holds both halves, and only float32 holds any two exactly.
            runs = [("float32", list(parts))]
        matrices, first = [], 0
        for name, run in runs:
            rows, inputs = sum(part.shape[0] for part in run), run[0].shape[1]
            sources = [self._source(part) for part in run]
            own_bias = None if bias is None else bias[first : first + rows]
            matrices.append(
                _native.Matrix(self._device.native, _native.Format[name], sources, inputs, gated, own_bias)
            )
            self.bytes_by_format[name] += matrices[-1].bytes
            self.parameters += rows * inputs
            first += rows
        self._unloaded += matrices
        return CpuMatrix(matrices, [name for name, _ in runs], gated)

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

    def _format_of(self, part: TensorRef) -> str:
        if part.dtype not in FLOAT_FORMATS and self._format not in (None, part.dtype, *FLOAT_FORMATS):
            raise ConfigError(
                f"Tensor {part.name!r} is already {part.dtype}, and quantizing again would add error. "
                "Leave out quantization, or start from a 16-bit checkpoint."
            )
        return self._format or part.dtype

    def _source(self, part: TensorRef) -> _native.Source:
        if part.path not in self._files:
            self._files[part.path] = _native.InputFile(str(part.path))
        return _native.Source(
            self._files[part.path],
            part.offset,
            _native.Format[part.dtype],
            part.shape[0],
            part.interleaved_head_dim,
        )
