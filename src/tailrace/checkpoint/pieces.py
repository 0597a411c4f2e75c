"""Some rows and columns of a stored matrix, for a rank that holds no more of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.gguf.tensor_types import BY_DTYPE
from tailrace.checkpoint.quantized.fp8 import Fp8Ref
from tailrace.checkpoint.quantized.raw import mapped
from tailrace.checkpoint.tensor import ExpandingRef, TensorRef
from tailrace.errors import ConfigError


@dataclass(frozen=True, slots=True)
class _Piece(TensorRef):
    lies_in_file: ClassVar[bool] = False
    source: TensorRef = field(kw_only=True)
    runs: Sequence[range] = field(kw_only=True)
    first_byte: int = field(kw_only=True)

    def stored(self) -> NDArray[np.uint8]:
        rows, columns = _stored_rows(self.source), slice(self.first_byte, self.first_byte + self.row_bytes)
        return np.concatenate([rows[run.start : run.stop, columns] for run in self.runs])


@dataclass(frozen=True, kw_only=True)
class _ExpandedColumns(ExpandingRef):
    source: ExpandingRef
    first_column: int

    def rows(self, start: int, stop: int) -> Self:
        return replace(super().rows(start, stop), source=self.source.rows(start, stop))

    def expanded(self, dtype: str) -> NDArray[Any]:
        return np.ascontiguousarray(self.source.expanded(dtype)[:, self.first_column :][:, : self.shape[1]])


@dataclass(frozen=True, kw_only=True)
class _Fp8Columns(Fp8Ref):
    """Still FP8, which a GPU keeps."""

    codes: TensorRef
    first_column: int

    def rows(self, start: int, stop: int) -> Self:
        return replace(super().rows(start, stop), codes=self.codes.rows(start, stop))

    def stored(self) -> NDArray[np.uint8]:
        return np.array(_stored_rows(self.codes)[:, self.first_column :][:, : self.shape[1]])


def cut_rows(parts: Sequence[TensorRef], runs: Sequence[range]) -> list[TensorRef]:
    """`runs` count through the parts' stacked rows."""
    pieces, first = [], 0
    for part in parts:
        rows = part.shape[0]
        own = [
            each for run in runs if (each := range(max(run.start - first, 0), min(run.stop - first, rows)))
        ]
        if part.lies_in_file:
            pieces += [part.rows(run.start, run.stop) for run in own]
        elif own:  # It is rearranged once, for all of its runs.
            pieces.append(_piece(part, own, range(part.shape[1])))
        first += rows
    return pieces


def cut_columns(matrix: TensorRef, columns: range) -> TensorRef:
    rows, inputs = matrix.shape
    if len(columns) == inputs:
        return matrix
    if not isinstance(matrix, ExpandingRef):
        return _piece(matrix, [range(rows)], columns)
    size = rows * (matrix.row_bytes * len(columns) // inputs)
    place = matrix.name, matrix.path, 0, size, matrix.dtype, (rows, len(columns))
    if isinstance(matrix, Fp8Ref):
        return _Fp8Columns(
            *place,
            scales=matrix.scales,
            quantizes_inputs=matrix.quantizes_inputs,
            codes=matrix,
            first_column=columns.start,
        )
    return _ExpandedColumns(*place, source=matrix, first_column=columns.start)


def _piece(matrix: TensorRef, runs: Sequence[range], columns: range) -> TensorRef:
    kind = BY_DTYPE[matrix.dtype]
    if columns.start % kind.block_values or columns.stop % kind.block_values:
        raise ConfigError(
            f"Tensor {matrix.name!r} is {matrix.dtype}, in blocks of {kind.block_values} inputs, and this "
            f"tensor_parallel_size would give a rank {len(columns)} of them. Choose a smaller one, or "
            "pipeline_parallel_size."
        )
    first, stop = (edge // kind.block_values * kind.block_bytes for edge in (columns.start, columns.stop))
    rows = sum(map(len, runs))
    place = matrix.name, matrix.path, 0, rows * (stop - first), matrix.dtype, (rows, len(columns))
    return _Piece(*place, source=matrix, runs=runs, first_byte=first)


def _stored_rows(matrix: TensorRef) -> NDArray[np.uint8]:
    """Mapped where it can be, so that the other ranks' columns are never copied."""
    if type(matrix) not in (TensorRef, Fp8Ref) or matrix.interleaved_head_dim:
        return matrix.stored()
    return mapped(matrix, "u1")
