"""Matrices that are cut or rearranged as they are read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.tensor import BY_DTYPE, FLOAT_FORMATS, ExpandingRef, TensorRef
from tailrace.errors import CheckpointError, ConfigError

MXFP4_BLOCK = 32


@dataclass(frozen=True, slots=True)
class _Piece(TensorRef):
    lies_in_file: ClassVar[bool] = False
    source: TensorRef = field(kw_only=True)
    runs: Sequence[range] = field(kw_only=True)
    first_byte: int = field(kw_only=True)

    def stored(self) -> NDArray[np.uint8]:
        from tailrace.checkpoint.quantized.raw import stored_rows

        rows, columns = stored_rows(self.source), slice(self.first_byte, self.first_byte + self.row_bytes)
        return np.concatenate([rows[run.start : run.stop, columns] for run in self.runs])


@dataclass(frozen=True, kw_only=True)
class _ExpandedColumns(ExpandingRef):
    source: ExpandingRef
    first_column: int

    def rows(self, start: int, stop: int) -> Self:
        return replace(super().rows(start, stop), source=self.source.rows(start, stop))

    def expanded(self, dtype: str) -> NDArray[Any]:
        return np.ascontiguousarray(self.source.expanded(dtype)[:, self.first_column :][:, : self.shape[1]])


def cut_rows(parts: Sequence[TensorRef], runs: Sequence[range]) -> list[TensorRef]:
    """`runs` are ranges of rows in the concatenation of the parts."""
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
    # Imported late, so that a plain model on one rank loads none of the quantized formats.
    from tailrace.checkpoint.scaled import ScaledRef

    rows, inputs = matrix.shape
    if len(columns) == inputs:
        return matrix
    if not isinstance(matrix, ExpandingRef):
        return _piece(matrix, [range(rows)], columns)
    if isinstance(matrix, ScaledRef) and matrix.can_keep(columns):
        return matrix.columns(columns)
    size = rows * (matrix.row_bytes * len(columns) // inputs)
    place = matrix.name, matrix.path, 0, size, matrix.dtype, (rows, len(columns))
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


@dataclass(frozen=True, slots=True)
class _Rearranged(TensorRef):
    lies_in_file: ClassVar[bool] = False
    sources: tuple[TensorRef, ...] = field(kw_only=True)
    alternates: bool = field(kw_only=True)
    """Whether the source's outputs are gate, up, gate, up..."""

    def stored(self) -> NDArray[np.uint8]:
        rows = self._rows()
        return np.concatenate([rows[0::2], rows[1::2]]) if self.alternates else rows

    def _rows(self) -> NDArray[np.uint8]:
        raise NotImplementedError


class _Transposed(_Rearranged):
    def _rows(self) -> NDArray[np.uint8]:
        outputs, inputs = self.shape
        numbers = self.sources[0].stored().view(f"u{self.row_bytes // inputs}").reshape(inputs, outputs)
        return np.ascontiguousarray(numbers.T).view(np.uint8)


@dataclass(frozen=True, kw_only=True)
class _Columns(ExpandingRef):
    """Its rows are the source's columns, from `first_row` on."""

    source: TensorRef
    first_row: int = 0

    def rows(self, start: int, stop: int) -> Self:
        return replace(super().rows(start, stop), first_row=self.first_row + start)

    def expanded(self, dtype: str) -> NDArray[Any]:
        return np.ascontiguousarray(self.source.read().T[self.first_row :][: self.shape[0]], dtype)


class _Mxfp4(_Rearranged):
    def _rows(self) -> NDArray[np.uint8]:
        """As GGUF's blocks: the scale, then byte i with values i and 16 + i. The source has 2i and 2i + 1."""
        codes, scales = (source.stored() for source in self.sources)
        first, second = np.ascontiguousarray(codes.view("<u8").reshape(-1, 2).T)
        low = np.uint64(0x0F0F0F0F0F0F0F0F)
        blocks = np.empty((len(first), 17), np.uint8)
        blocks[:, 0] = scales.ravel()
        blocks[:, 1::2] = (first & low | (second & low) << np.uint64(4)).view(np.uint8).reshape(-1, 8)
        blocks[:, 2::2] = (first >> np.uint64(4) & low | second & ~low).view(np.uint8).reshape(-1, 8)
        return blocks.reshape(self.shape[0], -1)


def transposed(matrix: TensorRef) -> TensorRef:
    """Quantized blocks run along the rows, so such a matrix is expanded. FP8's blocks are mostly square."""
    if isinstance(matrix, ExpandingRef):
        from tailrace.checkpoint.quantized.fp8 import Fp8Ref

        if isinstance(matrix, Fp8Ref) and (kept := matrix.transposed()):
            return kept
    place, shape = (matrix.name, matrix.path, 0), matrix.shape[::-1]
    if matrix.dtype in FLOAT_FORMATS and not matrix.is_derived:
        return _Transposed(*place, matrix.nbytes, matrix.dtype, shape, sources=(matrix,), alternates=False)
    return _Columns(*place, matrix.nbytes, "quantized", shape, source=matrix)


def transposed_expert(stack: TensorRef, expert: int, alternates: bool) -> TensorRef:
    """`stack` is [expert, input, output]."""
    own = stack.rows(expert, expert + 1)
    if stack.is_derived:
        if alternates:
            raise CheckpointError(
                f"Tensor {stack.name!r} is {stack.dtype} with its gate and up outputs interleaved, "
                "which is not implemented."
            )
        return transposed(own.matrices()[0])
    shape = stack.shape[:0:-1]
    return _Transposed(
        own.name, own.path, 0, own.nbytes, own.dtype, shape, sources=(own,), alternates=alternates
    )


def mxfp4_expert(codes: TensorRef, scales: TensorRef, expert: int, alternates: bool) -> TensorRef:
    """MXFP4 blocks are [expert, output, block, 16], and their scales [expert, output, block]."""
    sources = codes.rows(expert, expert + 1), scales.rows(expert, expert + 1)
    shape, size = (scales.shape[1], scales.shape[2] * MXFP4_BLOCK), sum(each.nbytes for each in sources)
    return _Mxfp4(codes.name, codes.path, 0, size, "mxfp4", shape, sources=sources, alternates=alternates)
