"""The tensors as a tool wrote them, each checked as it is taken for a derived one."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.files import unreadable
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

FLOATS = ("float16", "bfloat16", "float32")
INDICES = ("I32", "I64")
WORDS = ("I32",)


class RawTensors:
    def __init__(self, tensors: Mapping[str, TensorRef]) -> None:
        self._all = tensors
        self.left = dict(tensors)

    def take(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> TensorRef:
        """With no `shapes`, any matrix will do. Several modules may take the same tensor."""
        self.left.pop(name, None)
        tensor = self._all.get(name)
        if tensor is None:
            raise CheckpointError(f"The checkpoint lacks the tensor {name!r}, which its quantization needs.")
        if tensor.dtype not in dtypes:
            raise CheckpointError(
                f"Tensor {name!r} is {tensor.dtype}, but its quantization calls for {' or '.join(dtypes)}."
            )
        if not (tensor.shape in shapes if shapes else len(tensor.shape) == 2 and tensor.nbytes):
            expected = " or ".join(str(list(shape)) for shape in shapes) or "a matrix"
            raise CheckpointError(
                f"Tensor {name!r} has shape {list(tensor.shape)}, but its quantization calls for {expected}."
            )
        return tensor

    def take_indices(self, name: str, count: int) -> NDArray[np.intp]:
        tensor = self.take(name, INDICES, (count,))
        return tensor.stored().view(f"<i{tensor.row_bytes}").reshape(-1).astype(np.intp)


class Scheme(Protocol):
    """One tool's layout. Making one refuses the settings that are not implemented."""

    marks: tuple[str, ...]
    """A module is quantized if it has a tensor with one of these names, or a weight of such a type."""

    def derive(self, raw: RawTensors, module: str) -> TensorRef: ...


def mapped(tensor: TensorRef, dtype: str) -> NDArray[Any]:
    """A matrix's rows, mapped so that a slice along either axis reads only its own pages."""
    try:
        data = np.memmap(tensor.path, np.uint8, "r", tensor.offset, (tensor.shape[0], tensor.row_bytes))
    except OSError as error:
        raise unreadable(tensor.path, error) from None
    except ValueError:
        raise CheckpointError(f"{tensor.path} is cut short: it ends inside tensor '{tensor.name}'.") from None
    return np.asarray(data).view(dtype)


def to_half(values: NDArray[np.float32], scales: TensorRef) -> NDArray[np.float16]:
    """`values` come from `scales`, which is to blame if they do not fit."""
    if not np.abs(values).max(initial=0) <= np.finfo(np.float16).max:
        raise CheckpointError(f"Tensor {scales.name!r} has a scale that is not finite or is beyond float16.")
    return values.astype(np.float16)
