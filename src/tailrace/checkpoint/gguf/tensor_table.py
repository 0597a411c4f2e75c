"""A file's tensors, on their way from GGUF's names and arrangement to transformers'."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_LAYER_TENSOR = re.compile(r"blk\.([0-9]{1,9})\.(.*?)(\.weight|\.bias)?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class ComputedRef(TensorRef):
    """A few numbers that the file holds in another form. They are only ever read whole."""

    lies_in_file: ClassVar[bool] = False
    compute: "Callable[[], NDArray[Any]]" = field(kw_only=True, compare=False)

    def stored(self) -> "NDArray[np.uint8]":
        return self.compute().reshape(self.shape[0], -1).view("u1")


class TensorTable:
    """A tensor that we do not know keeps its name, and the loader then refuses it."""

    def __init__(self, stored: Mapping[str, TensorRef]) -> None:
        self.tensors = dict(stored)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def add(self, name: str, tensor: TensorRef) -> None:
        if name in self.tensors:
            raise CheckpointError(f"{tensor.path} holds tensor {name!r} under two names.")
        self.tensors[name] = replace(tensor, name=name)

    def in_layers(self, *modules: str) -> list[tuple[int, str, str, TensorRef]]:
        """The layer, module and ending of each tensor of these modules; with none, of every module."""
        matches = ((_LAYER_TENSOR.fullmatch(name), tensor) for name, tensor in self.tensors.items())
        return [
            (int(match[1]), match[2], match[3] or "", tensor)
            for match, tensor in matches
            if match and (not modules or match[2] in modules)
        ]

    def drop(self, is_unused: Callable[[int, str], bool]) -> None:
        """By layer and module."""
        for layer, module, _, tensor in self.in_layers():
            if is_unused(layer, module):
                del self.tensors[tensor.name]

    def split(self, fused: str, parts: Mapping[str, int]) -> None:
        """Into modules of so many rows."""
        for layer, _, ending, tensor in self.in_layers(fused):
            del self.tensors[tensor.name]
            for module, part in zip(parts, _cut(tensor, list(parts.values())), strict=True):
                self.add(f"blk.{layer}.{module}{ending}", part)

    def interleave(self, modules: Sequence[str], head_dim: int) -> None:
        for *_, tensor in self.in_layers(*modules):
            if tensor.shape[0] % head_dim:
                raise CheckpointError(
                    f"Tensor {tensor.name!r} in {tensor.path} has {tensor.shape[0]} rows, "
                    f"which do not divide into heads of {head_dim}."
                )
            self.tensors[tensor.name] = replace(tensor, interleaved_head_dim=head_dim)

    def reshape(self, module: str, shape_of: Callable[[tuple[int, ...]], tuple[int, ...]]) -> None:
        """The last axis stays, so that quantized blocks do."""
        for *_, tensor in self.in_layers(module):
            self.tensors[tensor.name] = replace(tensor, shape=shape_of(tensor.shape))

    def undo(self, tensor: TensorRef, function: "Callable[[NDArray[np.float32]], NDArray[Any]]") -> None:
        """`function` gives the values that the converter started from."""
        place = tensor.name, tensor.path, 0, 4 * math.prod(tensor.shape), "float32", tensor.shape
        self.tensors[tensor.name] = ComputedRef(*place, compute=lambda: function(tensor.read()))

    def lower_norms(self, is_raised: Callable[[str], bool]) -> None:
        """Where a norm multiplies by 1 + its weights, the converter adds the 1."""
        for name, tensor in list(self.tensors.items()):
            if is_raised(name):
                self.undo(tensor, lambda values: values - 1)

    def rename(self, outer: Mapping[str, str], in_layer: Mapping[str, str]) -> None:
        """`in_layer` has whole names, or else modules."""
        names = {name: new for name, new in outer.items() if name in self.tensors}
        for layer, module, ending, tensor in self.in_layers():
            if new := in_layer.get(module + ending) or (module in in_layer and in_layer[module] + ending):
                names[tensor.name] = f"model.layers.{layer}.{new}"
        for name, new in names.items():
            self.add(new, self.tensors.pop(name))

    def unstack(self, module: str, count: int, names: Sequence[str]) -> None:
        """Gives each of `count` experts its own gate, up and down matrices, called `names`."""
        gate, up, down = names
        stacks = {"gate": [gate], "up": [up], "gate_up": [gate, up], "down": [down]}
        held = {f"ffn_{kind}_exps": own for kind, own in stacks.items()}
        for layer, stack, ending, tensor in self.in_layers(*held):
            if tensor.shape[0] != count or len(tensor.shape) != (2 if ending == ".bias" else 3):
                raise CheckpointError(
                    f"Tensor {tensor.name!r} in {tensor.path} has shape {list(tensor.shape)}, "
                    f"which is not a stack of {count} experts."
                )
            del self.tensors[tensor.name]
            own = held[stack]
            for expert, whole in enumerate(tensor.matrices()):
                parts = [whole] if len(own) == 1 else _cut(whole, [whole.shape[0] // 2] * 2)
                for name, part in zip(own, parts, strict=True):
                    self.add(f"model.layers.{layer}.{module}.experts.{expert}.{name}{ending}", part)


def _cut(tensor: TensorRef, sizes: Sequence[int]) -> list[TensorRef]:
    if tensor.shape[0] != sum(sizes):
        raise CheckpointError(
            f"Tensor {tensor.name!r} in {tensor.path} has {tensor.shape[0]} rows, "
            f"but its parts have {' + '.join(map(str, sizes))}."
        )
    return [tensor.rows(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]
