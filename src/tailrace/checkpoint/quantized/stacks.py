"""Quantized experts that share one tensor, as [expert, rows, columns], with their scales beside it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.quantized.raw import E4M3, RawTensors, Scheme
from tailrace.checkpoint.tensor import ExpandingRef, TensorRef
from tailrace.errors import CheckpointError

# What follows a stack's name in the names of its scales, and what a module would call the same tensor.
_SUFFIXES = {
    "_scale_inv": "weight_scale_inv",
    "_scale": "weight_scale",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
}
_UNUSED_SUFFIXES = ("_input_scale", "_activation_scale")


@dataclass(frozen=True, kw_only=True)
class StackRef(ExpandingRef):
    experts: Sequence[TensorRef]

    def rows(self, start: int, stop: int) -> Self:
        return replace(super().rows(start, stop), experts=self.experts[start:stop])

    def matrices(self) -> list[Any]:
        return list(self.experts)

    def stored(self) -> NDArray[np.uint8]:
        return np.stack([each.stored().ravel() for each in self.experts])

    def expanded(self, dtype: str) -> NDArray[Any]:
        return np.stack([each.read() for each in self.experts]).astype(dtype, copy=False)


def stack_of(name: str, experts: Sequence[TensorRef]) -> StackRef:
    first, count = experts[0], len(experts)
    return StackRef(
        name, first.path, 0, count * first.nbytes, first.dtype, (count, *first.shape), experts=experts
    )


def is_stack(tensor: TensorRef, raw: RawTensors) -> bool:
    if len(tensor.shape) != 3 or not tensor.nbytes or tensor.name.endswith(tuple(_SUFFIXES)):
        return False
    return tensor.dtype in (E4M3, "U8", "I8") and any(tensor.name + each in raw.left for each in _SUFFIXES)


def derive_stack(scheme: Scheme, raw: RawTensors, codes: TensorRef) -> StackRef:
    """Each expert is read as a module would be."""
    name, count = codes.name, codes.shape[0]
    for suffix in _UNUSED_SUFFIXES:
        raw.left.pop(name + suffix, None)
    leaves = {"weight": codes.matrices()} | {
        leaf: _by_expert(raw.left.pop(name + suffix), count)
        for suffix, leaf in _SUFFIXES.items()
        if name + suffix in raw.left
    }
    experts = []
    for index in range(count):
        own = RawTensors({f"{name}.{leaf}": each[index] for leaf, each in leaves.items()})
        experts.append(replace(scheme.derive(own, name), name=name))
        if unused := next(iter(own.left.values()), None):
            raise CheckpointError(f"The checkpoint has {unused.name!r}, which its quantization does not use.")
    return stack_of(name, experts)


def _by_expert(scales: TensorRef, count: int) -> list[TensorRef]:
    if math.prod(scales.shape) == 1:
        return [replace(scales, shape=(1, 1))] * count
    if scales.shape[0] != count:
        raise CheckpointError(
            f"Tensor {scales.name!r} has shape {list(scales.shape)}, but there are {count} experts."
        )
    return scales.matrices()
