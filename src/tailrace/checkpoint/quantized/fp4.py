"""E2M1 weights, two in each byte with the even input lowest: NVFP4 and MXFP4."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from tailrace.checkpoint.quantized.raw import (
    BLOCK,
    E4M3,
    FLOATS,
    POWERS,
    Bytes,
    RawTensors,
    mapped,
    pair_up,
    read_scales,
)
from tailrace.checkpoint.scaled import NVFP4_BLOCK, Scaled, ScaledRef, scaled_row_bytes
from tailrace.checkpoint.tensor import BY_DTYPE, TensorRef
from tailrace.errors import CheckpointError

# The largest E2M1 code, times the largest E4M3 scale.
_LARGEST = 6 * 448


@dataclass(frozen=True, kw_only=True)
class Nvfp4Ref(ScaledRef):
    codes: TensorRef
    block_scales: TensorRef
    scale: TensorRef
    """One number, for the whole matrix."""
    scale_divides: bool = False

    def window(self, rows: range, columns: range) -> Scaled:
        codes, block_scales = (
            mapped(tensor, "u1")[rows.start : rows.stop, columns.start // size : columns.stop // size]
            for tensor, size in ((self.codes, 2), (self.block_scales, NVFP4_BLOCK))
        )
        if (block_scales & 0x7F == 0x7F).any():
            raise CheckpointError(f"Tensor {self.block_scales.name!r} has a scale that is not finite.")
        return Scaled(codes, np.full((len(rows), 1), self._factor(), np.float32), block_scales)

    def largest(self) -> float:
        """No weight's magnitude is above this."""
        return abs(self._factor()) * _LARGEST

    def _factor(self) -> float:
        scale = float(read_scales(self.scale)[0])
        if not self.scale_divides:
            return scale
        if abs(scale) < np.finfo(np.float32).tiny:
            raise CheckpointError(f"Tensor {self.scale.name!r} divides the weights, but it is {scale}.")
        return 1 / scale


def nvfp4_ref(raw: RawTensors, module: str, codes_leaf: str, scale_leaf: str, *, divides: bool) -> Nvfp4Ref:
    codes, rows, inputs = _take_codes(raw, f"{module}.{codes_leaf}", NVFP4_BLOCK)
    size = rows * scaled_row_bytes("nvfp4", inputs)
    return Nvfp4Ref(
        *(f"{module}.weight", codes.path, codes.offset, size, "nvfp4", (rows, inputs)),
        codes=codes,
        block_scales=raw.take(f"{module}.weight_scale", (E4M3,), (rows, inputs // NVFP4_BLOCK)),
        scale=raw.take(f"{module}.{scale_leaf}", FLOATS, (), (1,), (1, 1)),
        scale_divides=divides,
    )


@dataclass(frozen=True, kw_only=True)
class Mxfp4Ref(TensorRef):
    """`stored()` gives GGUF's blocks: the scale, and then byte i with codes i and i + 16."""

    is_derived: ClassVar[bool] = True
    codes: TensorRef
    scales: TensorRef

    def rows(self, start: int, stop: int) -> Self:
        codes, scales = self.codes.rows(start, stop), self.scales.rows(start, stop)
        return replace(super().rows(start, stop), offset=self.offset, codes=codes, scales=scales)

    def stored(self) -> Bytes:
        scales, halves = self.scales.stored().ravel(), self.codes.stored().ravel().view("<u8")
        if (scales == 255).any():
            raise CheckpointError(f"Tensor {self.scales.name!r} has a scale that is not finite.")
        blocks = np.empty((len(scales), BY_DTYPE["mxfp4"].block_bytes), np.uint8)
        blocks[:, 0] = scales
        blocks[:, 1::2], blocks[:, 2::2] = (
            each.reshape(-1, 8) for each in pair_up(halves[0::2], halves[1::2])
        )
        return blocks.reshape(self.shape[0], self.row_bytes)


def mxfp4_ref(raw: RawTensors, module: str, codes_name: str, scales_name: str) -> Mxfp4Ref:
    codes, rows, inputs = _take_codes(raw, codes_name, BLOCK)
    scales = raw.take(scales_name, POWERS, (rows, inputs // BLOCK))
    place = f"{module}.weight", codes.path, codes.offset, codes.nbytes + scales.nbytes
    return Mxfp4Ref(*place, "mxfp4", (rows, inputs), codes=codes, scales=scales)


def _take_codes(raw: RawTensors, name: str, block: int) -> tuple[TensorRef, int, int]:
    codes = raw.take(name, ("U8", "I8"))
    rows, inputs = codes.shape[0], 2 * codes.shape[1]
    if inputs % block:
        raise CheckpointError(f"Tensor {name!r} has {inputs} inputs, which are not whole blocks of {block}.")
    return codes, rows, inputs
