"""Replaces a model's weight matrices with proxies, so that its own code calls our kernels.

A `Weight` looks like a tensor of the activations' type. At first it computes in torch, from the memory-mapped
checkpoint, and records how the model uses it. A weight that is used only in matmuls or embedding lookups is
then packed for our kernels, and the original is dropped. Any other becomes a plain parameter.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from tailrace.backends.autodeploy.kernels import Kernels
from tailrace.checkpoint.tensor import FLOAT_FORMATS, ArrayRef
from tailrace.ops import Matrix

# How much is converted at a time, in a matmul before packing and during packing.
_SLICE_WEIGHTS = 2**21
_PACKED_TOGETHER_BYTES = 2**28
# MoE routers are not packed: they are tiny, and a wrong expert costs far more than other rounding.
_ROUTERS = ("gate", "router")

Use = Literal["rows", "columns", "other"]
"""Which axis of the stored matrix holds its outputs."""


class Stored:
    """One parameter: a matrix, or one for each expert."""

    def __init__(self, name: str, tensor: Tensor, likely_use: Use) -> None:
        self.name = name
        self.tensor = tensor
        self.shape = tensor.shape
        self.uses: set[Use] = set()
        self.likely_use = likely_use
        """The use to assume if the self-check never touches this weight."""
        self.owners: list[tuple[nn.Module, str]] = []
        self.kernels: Kernels | None = None
        self.packed: list[Matrix] = []

    @property
    def use(self) -> Use:
        return "other" if len(self.uses) > 1 else next(iter(self.uses), self.likely_use)

    def note(self, use: Use) -> None:
        if self.kernels is None:
            self.uses.add(use)
        elif use != self.use:
            raise NotImplementedError(f"The model uses {self.name} in a way that the self-check did not see.")


class Weight(Tensor):
    stored: Stored
    expert: int | None
    is_transposed: bool

    @staticmethod
    def __new__(cls, stored: Stored, expert: int | None = None, is_transposed: bool = False) -> "Weight":
        shape = stored.shape if expert is None else stored.shape[1:]
        dtype, device = (
            (stored.kernels.dtype, stored.kernels.place)
            if stored.kernels
            else (torch.float32, torch.device("cpu"))
        )
        weight = Tensor._make_wrapper_subclass(
            cls, shape[::-1] if is_transposed else shape, dtype=dtype, device=device
        )
        weight.stored, weight.expert, weight.is_transposed = stored, expert, is_transposed
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (handler := _HANDLERS.get(func)) and (result := handler(*args, **kwargs or {})) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def plain(weight: Weight) -> Tensor:
            weight.stored.note("other")
            with torch.inference_mode(False):  # A view of a `Weight` cannot be an inference tensor.
                return weight.original().float()

        args, kwargs = tree_map_only(Weight, plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def is_matrix(self) -> bool:
        return self.expert is not None or len(self.stored.shape) == 2

    def original(self) -> Tensor:
        tensor = self.stored.tensor if self.expert is None else self.stored.tensor[self.expert]
        return tensor.T if self.is_transposed else tensor

    def times(self, x: Tensor, is_transposed: bool) -> Tensor:
        """x @ self, or x @ self.T."""
        stored = self.stored
        stored.note("rows" if is_transposed != self.is_transposed else "columns")
        if stored.kernels is not None:
            return stored.kernels.linear(x, stored.packed[self.expert or 0])
        matrix = self.original() if is_transposed else self.original().T
        slices = torch.split(matrix, max(1, _SLICE_WEIGHTS // matrix.shape[1]))
        return torch.cat([functional.linear(x, each.to(x.dtype)) for each in slices], dim=-1)


def _is_matrix(value: object) -> bool:
    return isinstance(value, Weight) and value.is_matrix


def _linear(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor | None:
    if not _is_matrix(weight) or isinstance(input, Weight):
        return None
    y = weight.times(input, is_transposed=True)
    return y if bias is None else y.add_(bias)


def _matmul(x: Tensor, weight: Weight) -> Tensor | None:
    return weight.times(x, is_transposed=False) if _is_matrix(weight) and not isinstance(x, Weight) else None


def _addmm(bias: Tensor, x: Tensor, weight: Weight, **factors: float) -> Tensor | None:
    y = None if factors else _matmul(x, weight)
    return None if y is None else y.add_(bias)


def _bmm(x: Tensor, weight: Weight) -> Tensor | None:
    if not isinstance(weight, Weight) or isinstance(x, Weight):
        return None
    return torch.stack([Weight(weight.stored, expert).times(rows, False) for expert, rows in enumerate(x)])


def _embedding(
    input: Tensor, weight: Weight, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Tensor | None:
    stored = weight.stored
    if max_norm is not None or weight.expert is not None or weight.is_transposed:
        return None
    stored.note("rows")
    return (
        stored.tensor[input].float()
        if stored.kernels is None
        else stored.kernels.embed(input, stored.packed[0])
    )


def _expert(weight: Weight, index: Any) -> Weight | None:
    is_one = isinstance(index, int) or (type(index) is Tensor and index.ndim == 0)
    return (
        Weight(weight.stored, int(index))
        if isinstance(weight, Weight) and is_one and not weight.is_matrix
        else None
    )


def _transposed(weight: Weight) -> Weight | None:
    return Weight(weight.stored, weight.expert, not weight.is_transposed) if weight.is_matrix else None


def _converted(weight: Weight, *args: Any, **kwargs: Any) -> Weight | None:
    """Handles `Tensor.to` when it keeps the device, and keeps the type or widens it to float32."""
    if not isinstance(weight, Weight):
        return None
    own = torch.empty(0, dtype=weight.dtype, device=weight.device)
    wanted = own.to(*args, **kwargs)
    return weight if wanted.device == own.device and wanted.dtype in (own.dtype, torch.float32) else None


# A handler that returns None leaves the call to torch.
_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: _addmm,
    torch.bmm: _bmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((Tensor.t, Tensor.T.__get__), _transposed),  # type: ignore[attr-defined]
    Tensor.__getitem__: _expert,
    Tensor.to: _converted,
    Tensor.float: lambda weight: weight,
}


def install_proxies(model: nn.Module) -> list[Stored]:
    """Installs the `Weight` proxies. The model then computes in float32 without converting any matrix."""
    by_tensor: dict[int, Stored] = {}
    for prefix, module in model.named_modules():
        for name, parameter in list(module._parameters.items()):
            if (
                parameter is None
                or parameter.ndim not in (2, 3)
                or _format_of(parameter) not in FLOAT_FORMATS
            ):
                continue
            is_plain = isinstance(module, nn.Linear | nn.Embedding) and name == "weight"
            likely: Use = "rows" if is_plain else "columns" if isinstance(module, Conv1D) else "other"
            stored = by_tensor.setdefault(id(parameter), Stored(f"{prefix}.{name}", parameter.data, likely))
            stored.owners.append((module, name))
            if prefix.rpartition(".")[2] in _ROUTERS:
                stored.uses.add("other")
    for stored in by_tensor.values():
        _install(stored, Weight(stored))
    _convert_the_rest(model, torch.device("cpu"), torch.float32)
    return list(by_tensor.values())


def settle(model: Any, weights: list[Stored], kernels: Kernels, context: int) -> None:
    sizes: Counter[str] = Counter()
    head, tables = model.get_output_embeddings(), set()
    for stored in weights:
        sizes[_format_of(stored.tensor)] += stored.tensor.nbytes
        if any(module is head or isinstance(module, nn.Embedding) for module, _ in stored.owners):
            tables.add(stored.name)
    kernels.settle(sizes, tables, context)


def pack(model: nn.Module, weights: list[Stored], kernels: Kernels) -> None:
    for stored in weights:
        if stored.use == "other":
            _install(stored, nn.Parameter(stored.tensor, requires_grad=False))
            stored.tensor = torch.empty(0)
    _convert_the_rest(model, kernels.place, kernels.dtype)
    for group in _groups([stored for stored in weights if stored.use != "other"]):
        refs = [list(_refs(stored)) for stored in group]
        packed = iter(kernels.pack([ref for each in refs for ref in each]))
        for stored, each in zip(group, refs, strict=True):
            stored.packed = [next(packed) for _ in each]
            stored.kernels = kernels
            stored.tensor = torch.empty(0)
            _install(stored, Weight(stored))


def plain_tensors(model: nn.Module) -> Iterator[Tensor]:
    return (each for each in (*model.parameters(), *model.buffers()) if not isinstance(each, Weight))


def _install(stored: Stored, tensor: Any) -> None:
    for module, name in stored.owners:
        module._parameters[name] = tensor


def _convert_the_rest(model: nn.Module, place: torch.device, dtype: torch.dtype) -> None:
    """Copies the other tensors, so that none keeps the checkpoint mapped. Buffers keep their precision."""
    converted: dict[int, tuple[Tensor, Tensor]] = {}  # Keeping the originals keeps their ids unique.
    for module in model.modules():
        for name, value in vars(module).items():
            if type(value) is Tensor:  # Neither a parameter nor a buffer, so `to` would leave it behind.
                vars(module)[name] = value.to(place)
        tables: tuple[tuple[Any, torch.dtype], ...] = (
            (module._parameters, dtype),
            # Sinusoidal position embeddings are added to the activations, and must not widen them.
            (module._buffers, dtype if "Sinusoidal" in type(module).__name__ else torch.float32),
        )
        for table, wanted in tables:
            for name, tensor in table.items():
                if tensor is not None and not isinstance(tensor, Weight):
                    if id(tensor) not in converted:
                        own = wanted if _format_of(tensor) in FLOAT_FORMATS else tensor.dtype
                        copy = tensor.detach().to(place, own, copy=True)
                        converted[id(tensor)] = (
                            tensor,
                            nn.Parameter(copy, False) if table is module._parameters else copy,
                        )
                    table[name] = converted[id(tensor)][1]


def _groups(weights: list[Stored]) -> Iterator[list[Stored]]:
    group, size = [], 0
    for stored in weights:
        group.append(stored)
        if (size := size + stored.tensor.nbytes) >= _PACKED_TOGETHER_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _refs(stored: Stored) -> Iterator[ArrayRef]:
    for stored_matrix in stored.tensor.reshape(-1, *stored.shape[-2:]):
        matrix = stored_matrix.T if stored.use == "columns" else stored_matrix
        data = matrix.flatten().view(torch.uint8).view(len(matrix), -1).numpy()
        yield ArrayRef(
            stored.name, Path(), 0, data.nbytes, _format_of(matrix), tuple(matrix.shape), data=data
        )


def _format_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
