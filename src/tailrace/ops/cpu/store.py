"""Weights and LoRA adapters for the CPU kernels."""

from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint import TensorRef
from tailrace.checkpoint.tensor import SCALED_FORMATS, ArrayRef, ExpandingRef
from tailrace.errors import CheckpointError
from tailrace.ops.cpu import _native
from tailrace.ops.cpu.codebooks import native_format
from tailrace.ops.cpu.device import CpuDevice, reserve
from tailrace.ops.interface import FLOAT_FORMATS, Floats, LoraUpdate

if TYPE_CHECKING:
    from tailrace.checkpoint.quantized.raw import ScratchFile

_REARRANGED_BYTES = 2**27

CpuAdapter = _native.Adapter

# A tensor, and the memory that a matrix will read it from.
_Copy = tuple[TensorRef, NDArray[np.uint8]]


@dataclass(frozen=True)
class CpuMatrix:
    """Parts whose outputs lie side by side. There are several only if their formats differ.

    A gated matrix is one part, whose entry in `formats` names both halves' if those differ.
    """

    parts: list[_native.Matrix]
    formats: list[str]
    gated: bool

    @property
    def inputs(self) -> int:
        return self.parts[0].inputs

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)


@dataclass(frozen=True)
class CpuTable:
    """Its rows stay in their files."""

    sources: list[tuple[_native.Source, list[float]]]
    """For FP8, each comes with what its bytes stand for."""
    inputs: int


class CpuStore:
    """Matrices are only described until `load`, so that a bad checkpoint fails before any is read.

    With no `format`, each matrix keeps the one that it is stored in, or becomes float16 if that has no
    kernel. The tensors named in `extreme` are never narrowed, since float16 lacks the range for them.
    With `int16`, a 16-bit matrix is held as int16 if that suits it, though it keeps its format's name.
    """

    def __init__(
        self, device: CpuDevice, format: str | None = None, extreme: Container[str] = (), int16: bool = False
    ) -> None:
        self._int16 = int16
        self._device = device
        self._format = format
        self._extreme = extreme
        self._files: dict[Path, _native.InputFile] = {}
        self._unloaded: list[_native.Matrix] = []
        self._rearranged: deque[tuple[_native.Matrix, list[_Copy]]] = deque()
        self._scratch: ScratchFile[_native.Matrix] | None = None
        self._counted: list[tuple[str, _native.Matrix, int]] = []
        self.bytes_by_format: Counter[str] = Counter()
        """Until `load`, the most that the matrices can take: one in 12 bits may yet keep its floats."""
        self.matrix_formats: list[str] = []

    def matrix(
        self,
        parts: Sequence[TensorRef],
        bias: Floats | None = None,
        *,
        gated: bool = False,
        exact: bool = False,
    ) -> CpuMatrix:
        format_of = (lambda _: "float32") if exact else self._format_of
        runs = [(name, list(run)) for name, run in groupby(parts, format_of)]
        if gated and len(runs) > 1:
            halves = [sum(part.shape[0] for part in run) for _, run in runs]
            if halves == [halves[0]] * 2 and all(format_of(part) == part.dtype for part in parts):
                return self._mixed(parts, bias)
            runs = [("float32", list(parts))]  # Only float32 holds any two formats exactly.
        self.matrix_formats.append("+".join(name for name, _ in runs))
        matrices, first = [], 0
        for name, run in runs:
            rows = sum(part.shape[0] for part in run)
            own_bias = None if bias is None else bias[first : first + rows]
            matrices.append(self._describe(name, run, own_bias, gated))
            size = matrices[-1].bytes
            if matrices[-1].is_int16:
                size = max(size, 2 * rows * run[0].shape[1])
            self.bytes_by_format[name] += size
            self._counted.append((name, matrices[-1], size))
            first += rows
        return CpuMatrix(matrices, [name for name, _ in runs], gated)

    @property
    def kernel_formats(self) -> list[str]:
        has_int16 = self._int16 and self.bytes_by_format.keys() & {"float16", "bfloat16"}
        return [*self.bytes_by_format, *["int16"] * bool(has_int16)]

    def table(self, parts: Sequence[TensorRef]) -> CpuTable:
        return CpuTable([self._table_part(part) for part in parts], parts[0].shape[1])

    def vector(self, values: Floats) -> Floats:
        return np.ascontiguousarray(values, np.float32)

    def load(self) -> None:
        """Reads and packs every matrix on all threads and without the GIL. Plain ones take one call."""
        try:
            # The derived ones go first, so that the scratch file is gone before memory is at its fullest.
            if self._scratch is not None:
                for matrices in self._scratch.batches(self._device.threads):
                    _native.load_matrices(self._device.native, matrices)
            while self._rearranged:
                self._load_rearranged()
            _native.load_matrices(self._device.native, self._unloaded)
        except RuntimeError as error:
            raise CheckpointError(f"Cannot load the weights: {error}.") from None
        for name, matrix, size in self._counted:
            self.bytes_by_format[name] += matrix.bytes - size
        self._counted.clear()
        self._unloaded.clear()
        self._files.clear()
        self._scratch = None

    def _load_rearranged(self) -> None:
        """A few at a time, since each is in memory twice until it is packed."""
        matrices, copies, size = [], [], 0
        while self._rearranged and size < _REARRANGED_BYTES:
            matrix, own = self._rearranged.popleft()
            matrices.append(matrix)
            copies += own
            size += sum(part.nbytes for part, _ in own)
        with ThreadPoolExecutor(self._device.threads, "tailrace-weights") as pool:
            list(pool.map(lambda each: np.copyto(each[1], each[0].stored()), copies))
        _native.load_matrices(self._device.native, matrices)

    def _mixed(self, parts: Sequence[TensorRef], bias: Floats | None) -> CpuMatrix:
        """A gated matrix whose halves keep their two formats."""
        matrix, gate, up = self._describe("mixed", list(parts), bias, True), parts[0].dtype, parts[-1].dtype
        gate_bytes = sum(part.nbytes for part in parts if part.dtype == gate)
        share = matrix.bytes * gate_bytes // sum(part.nbytes for part in parts)
        self.bytes_by_format.update({gate: share, up: matrix.bytes - share})
        self.matrix_formats.append(f"{gate}+{up}")
        return CpuMatrix([matrix], [f"{gate} + {up}"], True)

    def _describe(
        self, format: str, run: list[TensorRef], bias: Floats | None, gated: bool
    ) -> _native.Matrix:
        add: Callable[[_native.Matrix], None] = self._unloaded.append
        if any(part.is_derived for part in run):
            from tailrace.checkpoint.quantized.raw import ScratchFile

            self._scratch = self._scratch or ScratchFile()
            is_final = format in ("float16", "mixed", *SCALED_FORMATS)
            run = self._scratch.place(run, format if is_final else "float32")
            add = self._scratch.add_reader
        elif not all(part.lies_in_file for part in run):
            copies = [(part, reserve(part.shape[0], part.row_bytes, np.uint8)) for part in run]
            run = [
                ArrayRef(part.name, part.path, 0, part.nbytes, part.dtype, part.shape, data=data)
                for part, data in copies
            ]
            add = lambda matrix: self._rearranged.append((matrix, copies))  # noqa: E731
        sources, inputs = [self._source(part) for part in run], run[0].shape[1]
        matrix = _native.Matrix(self._device.native, native_format(format), sources, inputs, gated, bias)
        if self._int16 and format in ("float16", "bfloat16"):
            matrix.prefer_int16()
        add(matrix)
        return matrix

    def _format_of(self, part: TensorRef) -> str:
        if self._format is not None and self._format not in FLOAT_FORMATS:
            part.check_quantizable(self._format)
        if self._format not in ("bfloat16", "float32") and part.name in self._extreme:
            return part.dtype if _has_kernel(part) else "float32"
        return self._format or (part.dtype if _has_kernel(part) else "float16")

    def _table_part(self, part: TensorRef) -> tuple[_native.Source, list[float]]:
        from tailrace.checkpoint.quantized.fp8 import Fp8Ref, scaled_values

        if isinstance(part, Fp8Ref) and part.scales.shape == (1, 1):
            codes = part.codes.rows(part.first_row, part.first_row + part.shape[0])
            values = scaled_values(part.scales, "float32")
            return self._source(replace(codes, dtype="float32")), values[0].tolist()
        if part.is_derived or not part.lies_in_file:
            raise CheckpointError(
                f"The table {part.name!r} is in {part.dtype} with several scales, which is not implemented."
            )
        return self._source(part), []

    def _source(self, part: TensorRef) -> _native.Source:
        if not isinstance(part, ArrayRef) and part.path not in self._files:
            self._files[part.path] = _native.InputFile(str(part.path))
        return _native.Source(
            _native.InputFile(part.data) if isinstance(part, ArrayRef) else self._files[part.path],
            part.offset,
            native_format(part.dtype),
            part.shape[0],
            part.interleaved_head_dim,
        )


def _has_kernel(part: TensorRef) -> bool:
    if not isinstance(part, ExpandingRef):
        return True
    from tailrace.checkpoint.scaled import ScaledRef

    return isinstance(part, ScaledRef)


def load_adapter(device: CpuDevice, matrices: Iterable[tuple[CpuMatrix, Sequence[LoraUpdate]]]) -> CpuAdapter:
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


def _stacked_down(device: CpuDevice, updates: Sequence[LoraUpdate]) -> _native.Matrix:
    format = _native.Format.float32
    sources = [
        _native.Source(_native.InputFile(each.down.view(np.uint8)), 0, format, len(each.down), 0)
        for each in updates
    ]
    return _native.Matrix(device.native, format, sources, updates[0].down.shape[1], False, None)
