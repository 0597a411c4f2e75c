"""One stored tensor, whichever format its file has."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tailrace.checkpoint.files import unreadable
from tailrace.checkpoint.gguf.tensor_types import BY_DTYPE
from tailrace.errors import CheckpointError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class TensorRef:
    """Where a row-major, little-endian tensor lies. `offset` counts from the start of the file."""

    name: str
    path: Path
    offset: int
    nbytes: int
    dtype: str
    """`bfloat16`, `float16`, `float32` or a GGUF block type such as `q4_k`. Any other type keeps its
    safetensors name."""
    shape: tuple[int, ...]
    interleaved_head_dim: int = 0
    """If not 0, the rows form heads of this size, each stored with its two halves interleaved: row i
    of the first half lies at 2i, and row i of the second at 2i + 1."""

    def rows(self, start: int, stop: int) -> "TensorRef":
        """The slice `[start:stop]` of the first axis."""
        if not self.shape or not 0 <= start <= stop <= self.shape[0]:
            raise IndexError(f"Rows {start}:{stop} are outside '{self.name}', of shape {self.shape}.")
        if (head := self.interleaved_head_dim) and (start % head or stop % head):
            raise IndexError(f"Rows {start}:{stop} cut through an interleaved head of '{self.name}'.")
        row_bytes = self.nbytes // max(self.shape[0], 1)
        return replace(
            self,
            offset=self.offset + start * row_bytes,
            nbytes=(stop - start) * row_bytes,
            shape=(stop - start, *self.shape[1:]),
        )

    def read(self) -> "NDArray[np.float32]":
        """A float32 copy, with its rows in transformers' order."""
        import numpy as np

        if self.dtype not in BY_DTYPE:
            raise CheckpointError(
                f"Tensor '{self.name}' in {self.path} has type {self.dtype}; "
                "only bfloat16, float16 and float32 are supported."
            )
        try:
            stored = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        except OSError as error:
            raise unreadable(self.path, error) from None
        if stored.size != self.nbytes:
            raise CheckpointError(f"{self.path} is cut short: it ends inside tensor '{self.name}'.")
        values = _as_floats(stored, self.dtype)
        if head := self.interleaved_head_dim:
            values = values.reshape(self.shape[0] // head, head // 2, 2, *self.shape[1:]).swapaxes(1, 2)
        return values.reshape(self.shape)


def _as_floats(stored: "NDArray[np.uint8]", dtype: str) -> "NDArray[np.float32]":
    import numpy as np

    if dtype == "bfloat16":
        widened = stored.view("<u2").astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    if dtype in ("float16", "float32") or not stored.size:
        return stored.view("<f2" if dtype == "float16" else "<f4").astype(np.float32, copy=False)
    import gguf

    return gguf.dequantize(stored, gguf.GGMLQuantizationType(BY_DTYPE[dtype].code))
