"""One stored tensor, whichever format its file has, and GGUF's tensor types."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from tailrace.checkpoint.files import unreadable
from tailrace.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FLOAT_FORMATS = ("bfloat16", "float16", "float32")


class TensorType(NamedTuple):
    code: int
    name: str
    dtype: str
    block_values: int
    block_bytes: int


SUPPORTED = (
    TensorType(0, "F32", "float32", 1, 4),
    TensorType(1, "F16", "float16", 1, 2),
    TensorType(30, "BF16", "bfloat16", 1, 2),
    TensorType(8, "Q8_0", "q8_0", 32, 34),
    TensorType(2, "Q4_0", "q4_0", 32, 18),
    TensorType(3, "Q4_1", "q4_1", 32, 20),
    TensorType(6, "Q5_0", "q5_0", 32, 22),
    TensorType(7, "Q5_1", "q5_1", 32, 24),
    TensorType(12, "Q4_K", "q4_k", 256, 144),
    TensorType(13, "Q5_K", "q5_k", 256, 176),
    TensorType(14, "Q6_K", "q6_k", 256, 210),
    TensorType(20, "IQ4_NL", "iq4_nl", 32, 18),
    TensorType(39, "MXFP4", "mxfp4", 32, 17),
    TensorType(23, "IQ4_XS", "iq4_xs", 256, 136),
    TensorType(10, "Q2_K", "q2_k", 256, 84),
    TensorType(11, "Q3_K", "q3_k", 256, 110),
    TensorType(19, "IQ1_S", "iq1_s", 256, 50),
    TensorType(29, "IQ1_M", "iq1_m", 256, 56),
    TensorType(16, "IQ2_XXS", "iq2_xxs", 256, 66),
    TensorType(17, "IQ2_XS", "iq2_xs", 256, 74),
    TensorType(22, "IQ2_S", "iq2_s", 256, 82),
    TensorType(18, "IQ3_XXS", "iq3_xxs", 256, 98),
    TensorType(21, "IQ3_S", "iq3_s", 256, 110),
    TensorType(34, "TQ1_0", "tq1_0", 256, 54),
    TensorType(35, "TQ2_0", "tq2_0", 256, 66),
    TensorType(41, "Q1_0", "q1_0", 128, 18),
    TensorType(42, "Q2_0", "q2_0", 64, 18),
)
BY_CODE = {kind.code: kind for kind in SUPPORTED}
BY_DTYPE = {kind.dtype: kind for kind in SUPPORTED}

INTEGER_FORMATS = tuple(kind.dtype for kind in SUPPORTED if kind.dtype not in FLOAT_FORMATS)
SCALED_FORMATS = ("fp8", "block_fp8", "nvfp4")
"""Small floats with scales beside them. `checkpoint/scaled.py` gives their layout."""

UNSUPPORTED_NAMES = {
    first_code + step: name
    for first_code, names in {
        4: "Q4_2 Q4_3",
        9: "Q8_1",
        15: "Q8_K",
        24: "I8 I16 I32 I64 F64",
        31: "Q4_0_4_4 Q4_0_4_8 Q4_0_8_8",
        36: "IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8",
        40: "NVFP4",
        43: "F8_E4M3",
    }.items()
    for step, name in enumerate(names.split())
}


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
    is_derived: ClassVar[bool] = False
    """Whether it is made from several stored tensors, so that `path` and `offset` do not tell it all."""
    lies_in_file: ClassVar[bool] = True
    """If false, its bytes can be read only through `stored`."""

    def rows(self, start: int, stop: int) -> Self:
        """The slice `[start:stop]` of the first axis."""
        if not self.shape or not 0 <= start <= stop <= self.shape[0]:
            raise IndexError(f"Rows {start}:{stop} are outside '{self.name}', of shape {self.shape}.")
        if (head := self.interleaved_head_dim) and (start % head or stop % head):
            raise IndexError(f"Rows {start}:{stop} cut through an interleaved head of '{self.name}'.")
        return replace(
            self,
            offset=self.offset + start * self.row_bytes,
            nbytes=(stop - start) * self.row_bytes,
            shape=(stop - start, *self.shape[1:]),
        )

    def matrices(self) -> list[Self]:
        """One matrix of a tensor with three axes."""
        return [replace(self.rows(i, i + 1), shape=self.shape[1:]) for i in range(self.shape[0])]

    @property
    def row_bytes(self) -> int:
        return self.nbytes // max(self.shape[0], 1) if self.shape else self.nbytes

    def stored(self) -> "NDArray[np.uint8]":
        """A copy of the bytes in `dtype`, as [rows, row_bytes], with the rows in transformers' order."""
        import numpy as np

        try:
            stored = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        except OSError as error:
            raise unreadable(self.path, error) from None
        if stored.size != self.nbytes:
            raise CheckpointError(f"{self.path} is cut short: it ends inside tensor '{self.name}'.")
        rows = self.shape[0] if self.shape else 1
        if head := self.interleaved_head_dim:
            stored = stored.reshape(rows // head, head // 2, 2, self.row_bytes).swapaxes(1, 2)
        return stored.reshape(rows, self.row_bytes)

    def check_quantizable(self, format: str) -> None:
        if self.dtype != format and (self.is_derived or self.dtype not in FLOAT_FORMATS):
            state = "quantized" if self.dtype == "float16" else self.dtype
            raise ConfigError(
                f"Tensor {self.name!r} is already {state}, and quantizing again would add error. "
                "Leave out quantization, or start from a 16-bit checkpoint."
            )

    def read(self) -> "NDArray[np.float32]":
        """A float32 copy, with its rows in transformers' order."""
        if self.dtype not in BY_DTYPE:
            raise CheckpointError(
                f"Tensor '{self.name}' in {self.path} has type {self.dtype}; "
                "only bfloat16, float16 and float32 are supported."
            )
        return as_floats(self.stored().reshape(-1), self.dtype).reshape(self.shape)


@dataclass(frozen=True, slots=True)
class ArrayRef(TensorRef):
    """A matrix that is already in memory. `offset` counts from the start of `data`."""

    data: "NDArray[np.uint8]" = field(kw_only=True, compare=False)
    """[rows, row_bytes], in one piece."""

    def stored(self) -> "NDArray[np.uint8]":
        first = self.offset // self.row_bytes
        return self.data[first : first + self.shape[0]].copy()


@dataclass(frozen=True, kw_only=True)
class ExpandingRef(TensorRef):
    """A matrix that can be loaded as floats, for a device whose kernels do not read its form."""

    is_derived: ClassVar[bool] = True

    def read(self) -> "NDArray[np.float32]":
        return self.expanded("float32")

    def expanded(self, dtype: str) -> "NDArray[Any]":
        """The weights in `float16` or `float32`."""
        raise NotImplementedError


def as_floats(stored: "NDArray[np.uint8]", dtype: str) -> "NDArray[np.float32]":
    import numpy as np

    if dtype == "bfloat16":
        widened = stored.view("<u2").astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    if dtype in ("float16", "float32") or not stored.size:
        return stored.view("<f2" if dtype == "float16" else "<f4").astype(np.float32, copy=False)
    if dtype in ("q1_0", "q2_0"):  # These are newer than the gguf package.
        blocks = stored.reshape(-1, BY_DTYPE[dtype].block_bytes)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        codes = 2 * bits if dtype == "q1_0" else bits[:, 0::2] + 2 * bits[:, 1::2]
        scales = blocks[:, :2].copy().view("<f2").astype(np.float32)
        return (scales * (codes - 1)).reshape(*stored.shape[:-1], -1)
    import gguf

    return gguf.dequantize(stored, gguf.GGMLQuantizationType(BY_DTYPE[dtype].code))
