"""FP8 weights with one scale for the tensor, or one for each output."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.quantized.bits import look_up
from tailrace.checkpoint.quantized.raw import FLOATS, RawTensors, to_half
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

STORED_TYPE = "F8_E4M3"


def _e4m3_values() -> NDArray[np.float32]:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    positive[-1] = np.nan  # The format has no infinity.
    return np.array([*positive, *-positive], np.float32)


_VALUES = _e4m3_values()
_LARGEST = 448


@dataclass(frozen=True, kw_only=True)
class Fp8Ref(TensorRef):
    """`stored()` gives e4m3fn bytes. A weight is its byte's value times its row's scale."""

    is_derived: ClassVar[bool] = True
    scales: TensorRef
    quantizes_inputs: bool
    """Whether the checkpoint was made to run with FP8 activations too."""

    def rows(self, start: int, stop: int) -> Self:
        part = super().rows(start, stop)
        is_per_row = self.scales.shape[:1] == self.shape[:1]
        return replace(part, scales=self.scales.rows(start, stop)) if is_per_row else part

    def row_scales(self) -> NDArray[np.float32]:
        scales = self.scales.read().reshape(-1)
        if not np.isfinite(scales).all():
            raise CheckpointError(f"Tensor {self.scales.name!r} has a scale that is not finite.")
        return np.broadcast_to(scales, self.shape[:1]).copy()

    def read(self) -> NDArray[np.float32]:
        return self.expanded("float32")

    def expanded(self, dtype: str) -> NDArray[Any]:
        """The weights in `float16` or `float32`."""
        scales = self.row_scales()
        if dtype == "float16":
            to_half(scales * _LARGEST, self.scales)
        return look_up((scales[:, None] * _VALUES).astype(dtype), self.stored().reshape(self.shape))


def fp8_ref(raw: RawTensors, module: str, *, quantizes_inputs: bool) -> Fp8Ref:
    codes = raw.take(f"{module}.weight", (STORED_TYPE,))
    rows = codes.shape[0]
    scales = raw.take(f"{module}.weight_scale", FLOATS, (), (1,), (1, 1), (rows,), (rows, 1))
    place = codes.name, codes.path, codes.offset, codes.nbytes
    return Fp8Ref(*place, "fp8", codes.shape, scales=scales, quantizes_inputs=quantizes_inputs)
