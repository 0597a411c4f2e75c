"""FP8 weights with one scale for the tensor, or one for each output."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.quantized.bits import look_up
from tailrace.checkpoint.quantized.raw import FLOATS, RawTensors, to_half
from tailrace.checkpoint.tensor import ExpandingRef, TensorRef
from tailrace.errors import CheckpointError

STORED_TYPE = "F8_E4M3"
POWERS = ("F8_E8M0", "U8")
"""Types of scale whose byte is a power of two's exponent, plus 127."""


def _e4m3_values() -> NDArray[np.float32]:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    positive[-1] = np.nan  # The format has no infinity.
    return np.array([*positive, *-positive], np.float32)


_VALUES = _e4m3_values()
_LARGEST = 448


def read_scales(scales: TensorRef) -> NDArray[np.float32]:
    if scales.dtype in POWERS:
        exponents = scales.stored().reshape(-1).astype(np.int32)
        values = np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents - 127)).astype(np.float32)
    else:
        values = scales.read().reshape(-1)
    if not np.isfinite(values).all():
        raise CheckpointError(f"Tensor {scales.name!r} has a scale that is not finite.")
    return values


def scaled_values(scales: TensorRef, dtype: str) -> NDArray[Any]:
    """[scale, 256]: what each byte stands for."""
    values = read_scales(scales)
    if dtype == "float16":
        to_half(values * _LARGEST, scales)
    return (values[:, None] * _VALUES).astype(dtype)


@dataclass(frozen=True, kw_only=True)
class Fp8Ref(ExpandingRef):
    """`stored()` gives e4m3fn bytes. A weight is its byte's value times its row's scale."""

    scales: TensorRef
    quantizes_inputs: bool
    """Whether the checkpoint was made to run with FP8 activations too."""

    def rows(self, start: int, stop: int) -> Self:
        part = super().rows(start, stop)
        is_per_row = self.scales.shape[:1] == self.shape[:1]
        return replace(part, scales=self.scales.rows(start, stop)) if is_per_row else part

    def row_scales(self) -> NDArray[np.float32]:
        return np.broadcast_to(read_scales(self.scales), self.shape[:1]).copy()

    def expanded(self, dtype: str) -> NDArray[Any]:
        tables = np.broadcast_to(scaled_values(self.scales, dtype), (self.shape[0], 256))
        return look_up(tables, self.stored().reshape(self.shape))


def fp8_ref(raw: RawTensors, module: str, *, quantizes_inputs: bool, scale: str | None = None) -> Fp8Ref:
    codes = raw.take(f"{module}.weight", (STORED_TYPE,))
    rows = codes.shape[0]
    scales = raw.take(scale or f"{module}.weight_scale", FLOATS, (), (1,), (1, 1), (rows,), (rows, 1))
    place = codes.name, codes.path, codes.offset, codes.nbytes
    return Fp8Ref(*place, "fp8", codes.shape, scales=scales, quantizes_inputs=quantizes_inputs)
