"""A parameter's matrices as references into the checkpoint, read a slice at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from tailrace.checkpoint.pieces import transposed
from tailrace.checkpoint.tensor import FLOAT_FORMATS, ArrayRef, TensorRef
from tailrace.errors import CheckpointError

# How much is in float32 at a time.
_SLICE_WEIGHTS = 2**21
_TORCH_TYPES: dict[str, torch.dtype] = {
    **{name: getattr(torch, name) for name in FLOAT_FORMATS},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BOOL": torch.bool,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def format_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def tensor_of(ref: TensorRef) -> Tensor:
    """A copy in the stored type. Quantized weights become float32."""
    if ref.is_derived:
        return torch.from_numpy(ref.read())
    if ref.dtype not in _TORCH_TYPES:
        raise CheckpointError(f"Tensor {ref.name!r} has the type {ref.dtype}, which is not implemented.")
    if not ref.nbytes:
        return torch.empty(ref.shape, dtype=_TORCH_TYPES[ref.dtype])
    return torch.from_numpy(ref.stored().reshape(-1)).view(_TORCH_TYPES[ref.dtype]).view(ref.shape)


def ref_of(name: str, tensor: Tensor) -> ArrayRef:
    """It shares the memory of a contiguous tensor."""
    rows = len(tensor) if tensor.ndim else 1
    data = tensor.detach().contiguous().view(-1).view(torch.uint8).view(rows, -1).numpy()
    return ArrayRef(name, Path(), 0, data.nbytes, format_of(tensor), tuple(tensor.shape), data=data)


def is_matrix_shape(shape: Sequence[int]) -> bool:
    """One matrix, or one for each expert. [channel, 1, tap] is a depthwise convolution."""
    return all(shape) and (len(shape) == 2 or (len(shape) == 3 and shape[1] > 1))


@dataclass(frozen=True)
class Matrices:
    parts: Sequence[Sequence[TensorRef]]
    """For each matrix, the tensors whose rows it joins."""
    is_stack: bool
    is_transposed: bool = False
    """Whether the parameter holds the transpose of each matrix."""

    @classmethod
    def of(cls, ref: TensorRef) -> Self:
        if len(ref.shape) == 2:
            return cls([[ref]], is_stack=False)
        if isinstance(ref, ArrayRef):  # Its `data` must have a row for each row of a matrix.
            ref = replace(ref, data=ref.data.reshape(ref.shape[0] * ref.shape[1], -1))
        return cls([[each] for each in ref.matrices()], is_stack=True)

    @property
    def shape(self) -> torch.Size:
        sides = sum(part.shape[0] for part in self.parts[0]), self.parts[0][0].shape[1]
        return torch.Size((len(self.parts),) * self.is_stack + (sides[::-1] if self.is_transposed else sides))

    @property
    def refs(self) -> list[TensorRef]:
        return [part for matrix in self.parts for part in matrix]

    def named(self, name: str) -> Self:
        """With the parameter's name in place of the file's. An expert's also has its index, as in a file."""
        names = [f"{name}.{at}.weight" for at in range(len(self.parts))] if self.is_stack else [name]
        parts = [
            [replace(part, name=own) for part in each] for own, each in zip(names, self.parts, strict=True)
        ]
        return replace(self, parts=parts)

    def grouped(self, groups: int) -> Self:
        """One matrix that is not transposed, as a stack of equal runs of its rows."""
        size = self.shape[0] // groups
        runs = [self.rows(start, start + size).parts[0] for start in range(0, self.shape[0], size)]
        return replace(self, parts=runs, is_stack=True)

    def rows(self, start: int, stop: int) -> Self:
        """Of each matrix as it is stored."""
        return replace(self, parts=[list(self._rows(at, start, stop)) for at in range(len(self.parts))])

    def read(self, index: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        """The whole parameter, or one matrix of a stack."""
        if index is None and self.is_stack:
            whole = torch.empty(self.shape, dtype=dtype)
            for at in range(len(whole)):
                whole[at] = self.read(at, dtype)
            return whole
        matrix = torch.cat([each.to(dtype) for each in self._slices(index or 0)])
        return matrix.T.contiguous() if self.is_transposed else matrix

    def times(self, x: Tensor, index: int, by_rows: bool) -> Tensor:
        """x @ matrix.T if `by_rows`, and else x @ matrix."""
        slices = (each.to(x.dtype) for each in self._slices(index))
        if by_rows != self.is_transposed:
            return torch.cat([x @ each.T for each in slices], dim=-1)
        y, start = x.new_zeros(*x.shape[:-1], self.parts[index][0].shape[1]), 0
        for each in slices:
            y += x[..., start : start + len(each)] @ each
            start += len(each)
        return y

    def look_up(self, ids: Tensor) -> Tensor:
        if self.is_transposed or not ids.numel():
            return self.read()[ids]
        distinct, inverse = torch.unique(ids, return_inverse=True)
        if not 0 <= distinct[0] <= distinct[-1] < self.shape[0]:
            raise IndexError(f"an id is outside {self.parts[0][0].name}")
        rows = [tensor_of(part).float() for at in distinct.tolist() for part in self._rows(0, at, at + 1)]
        return torch.cat(rows)[inverse]

    def with_outputs_in_rows(self, by_rows: bool) -> Sequence[Sequence[TensorRef]]:
        """Each matrix's parts as the kernels take them, for the product that `times` would compute."""
        if by_rows != self.is_transposed:
            return self.parts
        joined = (
            parts[0] if len(parts) == 1 else ref_of(parts[0].name, torch.cat(list(map(tensor_of, parts))))
            for parts in self.parts
        )
        return [[transposed(each)] for each in joined]

    def _slices(self, index: int) -> Iterator[Tensor]:
        for part in self.parts[index]:
            rows, step = part.shape[0], max(1, _SLICE_WEIGHTS // part.shape[1])
            for start in range(0, rows, step):
                yield tensor_of(part.rows(start, min(start + step, rows)))

    def _rows(self, index: int, start: int, stop: int) -> Iterator[TensorRef]:
        for part in self.parts[index]:
            rows = part.shape[0]
            if start < rows and stop > 0:
                yield part.rows(max(start, 0), min(stop, rows))
            start, stop = start - rows, stop - rows
