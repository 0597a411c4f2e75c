"""A state dict whose matrices stay in their files while transformers loads it.

transformers renames a checkpoint's tensors, and stacks and joins those of experts. A `Lazy` follows these
steps without reading anything, so a model's load needs no memory for its matrices, and quantized ones reach
our kernels as they are stored. Any other operation reads the tensor.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tailrace.backends.autodeploy.matrices import Matrices, is_matrix_shape, tensor_of
from tailrace.checkpoint.quantized.fp4 import Mxfp4Ref
from tailrace.checkpoint.tensor import FLOAT_FORMATS, TensorRef
from tailrace.errors import CheckpointError


@dataclass
class _Contents:
    matrices: Matrices
    tensor: Tensor | None = None
    """Once it is read it is kept, since the model may change it in place."""


class Lazy(Tensor):
    contents: _Contents

    @staticmethod
    def __new__(cls, contents: _Contents, dtype: torch.dtype) -> "Lazy":
        lazy = Tensor._make_wrapper_subclass(
            cls, contents.matrices.shape, dtype=dtype, device=torch.device("cpu")
        )
        lazy.contents = contents
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (handler := _HANDLERS.get(func)) and (result := handler(*args, **kwargs or {})) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Lazy, Lazy.read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def read(self) -> Tensor:
        if self.contents.tensor is None:
            self.contents.tensor = self.contents.matrices.read(dtype=self.dtype)
        return self.contents.tensor


def unread(tensor: object) -> Matrices | None:
    return tensor.contents.matrices if isinstance(tensor, Lazy) and tensor.contents.tensor is None else None


def _converted(lazy: Tensor, *args: Any, **kwargs: Any) -> Lazy | None:
    """The matrices keep their stored type, as they do on a native target."""
    if (matrices := unread(lazy)) is None:
        return None
    wanted = torch.empty(0, dtype=lazy.dtype).to(*args, **kwargs)
    return Lazy(_Contents(matrices), wanted.dtype) if wanted.is_cpu and wanted.is_floating_point() else None


def _alike(tensors: Sequence[Tensor]) -> list[Matrices]:
    """Empty unless all are unread, and agree in all but their rows."""
    found = [matrices for each in tensors if (matrices := unread(each))]
    kinds = {
        (len(each.parts), each.is_stack, each.is_transposed, each.parts[0][0].shape[1]) for each in found
    }
    return found if len(found) == len(tensors) and len(kinds) == 1 else []


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Lazy | None:
    found = _alike(tensors)
    if not found or found[0].is_stack or dim != 0 or len({each.shape for each in tensors}) > 1:
        return None
    stack = replace(found[0], parts=[each.parts[0] for each in found], is_stack=True)
    return Lazy(_Contents(stack), tensors[0].dtype)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Lazy | None:
    found = _alike(tensors)
    if not found or dim % tensors[0].ndim != found[0].is_stack + found[0].is_transposed:
        return None
    parts = [[part for each in found for part in each.parts[at]] for at in range(len(found[0].parts))]
    return Lazy(_Contents(replace(found[0], parts=parts)), tensors[0].dtype)


def _chunk(lazy: Tensor, chunks: int, dim: int = 0) -> tuple[Lazy, ...] | None:
    matrices = unread(lazy)
    if matrices is None or dim % lazy.ndim != matrices.is_stack + matrices.is_transposed:
        return None
    rows = lazy.shape[dim]
    size = -(-rows // chunks)
    return tuple(Lazy(_Contents(matrices.rows(at, at + size)), lazy.dtype) for at in range(0, rows, size))


def _transpose(lazy: Tensor, dim0: int, dim1: int) -> Lazy | None:
    matrices, axes = unread(lazy), lazy.ndim
    if matrices is None or {dim0 % axes, dim1 % axes} != {axes - 2, axes - 1}:
        return None
    return Lazy(_Contents(replace(matrices, is_transposed=not matrices.is_transposed)), lazy.dtype)


# A handler that returns None leaves the call to torch.
_HANDLERS: dict[Any, Callable[..., object]] = {
    torch.chunk: _chunk,
    torch.stack: _stack,
    torch.cat: _cat,
    **dict.fromkeys((torch.transpose, Tensor.transpose), _transpose),
    **dict.fromkeys((Tensor.detach, Tensor.data.__get__), lambda lazy: Lazy(lazy.contents, lazy.dtype)),  # type: ignore[attr-defined]
    Tensor.__getitem__: lambda lazy, index: lazy if index is ... else None,
    Tensor.to: _converted,
}


def state_dict(tensors: Mapping[str, TensorRef]) -> dict[str, Tensor]:
    left, state = dict(tensors), {}
    for name in tensors:
        stem = name.removesuffix("_blocks")
        if stem != name and f"{stem}_scales" in left:
            experts = _mxfp4_experts(left.pop(name), left.pop(f"{stem}_scales"))
            state[stem] = Lazy(_Contents(experts), torch.bfloat16)
    return state | {name: _lazy_or_read(ref) for name, ref in left.items()}


def _lazy_or_read(ref: TensorRef) -> Tensor:
    if not is_matrix_shape(ref.shape) or not (ref.is_derived or ref.dtype in FLOAT_FORMATS):
        return tensor_of(ref)
    return Lazy(_Contents(Matrices.of(ref)), torch.bfloat16 if ref.is_derived else getattr(torch, ref.dtype))


def _mxfp4_experts(blocks: TensorRef, scales: TensorRef) -> Matrices:
    """gpt-oss stores [expert, output, block, 16], for a parameter that is [expert, input, output]."""
    if (
        {blocks.dtype, scales.dtype} != {"U8"}
        or len(scales.shape) != 3
        or blocks.shape != (*scales.shape, 16)
    ):
        raise CheckpointError(f"Tensors {blocks.name!r} and {scales.name!r} are not MXFP4 blocks and scales.")
    experts, (_, rows, count) = [], scales.shape
    for codes, own in zip(blocks.matrices(), scales.matrices(), strict=True):
        place = codes.name, codes.path, codes.offset, codes.nbytes + own.nbytes, "mxfp4", (rows, 32 * count)
        experts.append([Mxfp4Ref(*place, codes=replace(codes, shape=(rows, 16 * count)), scales=own)])
    return Matrices(experts, is_stack=True, is_transposed=True)


def make_plain(model: nn.Module, *, keep_unread: bool) -> None:
    """Replaces each `Lazy` by an ordinary tensor, or all but the parameters that have not been read."""
    parameters: dict[int, tuple[Lazy, nn.Parameter]] = {}  # Keeping the originals keeps their ids unique.
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if isinstance(buffer, Lazy):
                module._buffers[name] = buffer.read()
        for name, lazy in module._parameters.items():
            if isinstance(lazy, Lazy) and not (keep_unread and unread(lazy)):
                pair = lazy, nn.Parameter(lazy.read(), requires_grad=False)
                module._parameters[name] = parameters.setdefault(id(lazy), pair)[1]
