"""Matrices that are rearranged as they are read: gpt-oss's experts, and latent attention's keys."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.tensor import FLOAT_FORMATS, ExpandingRef, TensorRef

MXFP4_BLOCK = 32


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
    """Quantized blocks run along the rows, so such a matrix is expanded."""
    place, shape = (matrix.name, matrix.path, 0), matrix.shape[::-1]
    if matrix.dtype in FLOAT_FORMATS and not matrix.is_derived:
        return _Transposed(*place, matrix.nbytes, matrix.dtype, shape, sources=(matrix,), alternates=False)
    return _Columns(*place, matrix.nbytes, "quantized", shape, source=matrix)


def transposed_expert(stack: TensorRef, expert: int, alternates: bool) -> TensorRef:
    """`stack` is [expert, input, output]."""
    own = stack.rows(expert, expert + 1)
    shape = stack.shape[:0:-1]
    return _Transposed(
        own.name, own.path, 0, own.nbytes, own.dtype, shape, sources=(own,), alternates=alternates
    )


def mxfp4_expert(codes: TensorRef, scales: TensorRef, expert: int, alternates: bool) -> TensorRef:
    """They are [expert, output, block, 16] and [expert, output, block]."""
    sources = codes.rows(expert, expert + 1), scales.rows(expert, expert + 1)
    shape, size = (scales.shape[1], scales.shape[2] * MXFP4_BLOCK), sum(each.nbytes for each in sources)
    return _Mxfp4(codes.name, codes.path, 0, size, "mxfp4", shape, sources=sources, alternates=alternates)
