"""FP8 and NVFP4 matrices, in the form in which a checkpoint's reader hands them to a device."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.tensor import ExpandingRef
from tailrace.errors import CheckpointError

FP8_BLOCK, NVFP4_BLOCK = 128, 16


def _e4m3_values() -> NDArray[np.float32]:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    positive[-1] = np.nan  # The format has no infinity.
    return np.array([*positive, *-positive], np.float32)


E4M3_VALUES = _e4m3_values()
E2M1_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()


class Scaled(NamedTuple):
    """Some rows of a matrix. A weight is its code's value, times its block's scale, times its scale."""

    codes: NDArray[np.uint8]
    """E4M3, as [rows, inputs]. For nvfp4 they are E2M1, as [rows, inputs / 2], the even input lowest."""
    scales: NDArray[np.float32]
    """[rows, 1]. For block_fp8 there is one for each 128 inputs, of which the last may be fewer."""
    block_scales: NDArray[np.uint8] | None = None
    """For nvfp4 only: E4M3, as [rows, inputs / 16]."""


def scaled_row_bytes(format: str, inputs: int) -> int:
    if format == "nvfp4":
        return inputs // 2 + inputs // NVFP4_BLOCK + 4
    return inputs + 4 * (-(-inputs // FP8_BLOCK) if format == "block_fp8" else 1)


def scaled_rows(arrays: Scaled) -> NDArray[np.uint8]:
    """Each row as its codes, then its blocks' scales, then its float32 scales."""
    scales = np.array(arrays.scales, "<f4", order="C").view(np.uint8)
    return np.hstack([each for each in (arrays.codes, arrays.block_scales, scales) if each is not None])


def scaled_floats(arrays: Scaled) -> NDArray[np.float32]:
    codes, scales, block_scales = arrays
    if block_scales is None:
        values = E4M3_VALUES[np.ascontiguousarray(codes)]  # The result has the order of the codes.
    else:
        values = E2M1_VALUES[np.stack([codes & 15, codes >> 4], axis=-1)].reshape(
            len(codes), 2 * codes.shape[1]
        )
        values *= E4M3_VALUES[block_scales].repeat(NVFP4_BLOCK, axis=1)
    values *= scales.repeat(FP8_BLOCK, axis=1)[:, : values.shape[1]] if scales.shape[1] > 1 else scales
    return values


@dataclass(frozen=True, kw_only=True)
class ScaledRef(ExpandingRef):
    """A matrix in one of `SCALED_FORMATS`, or a part of one. `nbytes` counts by `scaled_row_bytes`."""

    first_row: int = 0
    first_column: int = 0

    def window(self, rows: range, columns: range) -> Scaled:
        """Reads a part of the whole matrix. The columns start at a block. The arrays may be views."""
        raise NotImplementedError

    def arrays(self) -> Scaled:
        rows, inputs = self.shape
        return self.window(
            range(self.first_row, self.first_row + rows), range(self.first_column, self.first_column + inputs)
        )

    def rows(self, start: int, stop: int) -> Self:
        return replace(super().rows(start, stop), offset=self.offset, first_row=self.first_row + start)

    def can_keep(self, columns: range) -> bool:
        """Whether these columns alone are a matrix of the same format."""
        if self.dtype == "nvfp4":
            return columns.start % NVFP4_BLOCK == 0 and columns.stop % NVFP4_BLOCK == 0
        return self.dtype == "fp8" or columns.start % FP8_BLOCK == 0

    def columns(self, columns: range) -> Self:
        rows, first = self.shape[0], self.first_column + columns.start
        size = rows * scaled_row_bytes(self.dtype, len(columns))
        return replace(self, shape=(rows, len(columns)), nbytes=size, first_column=first)

    def stored(self) -> NDArray[np.uint8]:
        return scaled_rows(self.arrays())

    def expanded(self, dtype: str) -> NDArray[Any]:
        values = scaled_floats(self.arrays())
        if dtype == "float16" and np.abs(values).max(initial=0) > np.finfo(np.float16).max:
            raise CheckpointError(f"Tensor {self.name!r} has a weight that is beyond float16.")
        return values.astype(dtype, copy=False)
