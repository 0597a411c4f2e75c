"""The method `fp8`: FP8 weights with a scale for each block of rows and inputs, or with no blocks."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from tailrace.checkpoint.quantized.fp8 import POWERS, STORED_TYPE, fp8_ref, scaled_values
from tailrace.checkpoint.quantized.options import word
from tailrace.checkpoint.quantized.raw import FLOATS, RawTensors
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.tensor import ExpandingRef, TensorRef

_Side = Annotated[int, Meta(ge=1, le=2**30)]
_SHARD = re.compile(r"(.*)\.shard_[0-9]+")
# The indices of so many weights stay in the processor's cache.
_PIECE_WEIGHTS = 2**16


@dataclass(frozen=True, kw_only=True)
class BlockFp8Ref(ExpandingRef):
    """`stored()` gives e4m3fn bytes. A weight is its byte's value times its block's scale."""

    scales: TensorRef
    """Of the whole matrix, whose last blocks may be smaller than the others."""
    block: tuple[int, int]
    first_row: int = 0

    def rows(self, start: int, stop: int) -> Self:
        return replace(super().rows(start, stop), first_row=self.first_row + start)

    def expanded(self, dtype: str) -> NDArray[Any]:
        (height, width), (rows, inputs) = self.block, self.shape
        bands = range(self.first_row // height, -(-(self.first_row + rows) // height))
        scales = self.scales.rows(bands.start, bands.stop)
        # Rounding to float16 is slow, so each block's 256 values are rounded once and looked up.
        tables = scaled_values(scales, dtype).reshape(len(bands), scales.shape[1] * 256)
        starts, step = np.arange(inputs) // width * 256, max(_PIECE_WEIGHTS // inputs, 1)
        codes, out = self.stored(), np.empty(self.shape, dtype)
        for band, table in zip(bands, tables, strict=True):
            top = band * height - self.first_row
            bottom = min(top + height, rows)
            for row in range(max(top, 0), bottom, step):
                piece = slice(row, min(row + step, bottom))
                table.take(codes[piece] + starts, out=out[piece], mode="wrap")
        return out


class Fp8:
    """The lists of modules to convert or to leave alone are not needed: the tensors' types show."""

    marks: tuple[str, ...] = ("weight_scale_inv", STORED_TYPE)

    def __init__(self, settings: Settings) -> None:
        word(settings, "fmt", "e4m3")
        word(settings, "scale_fmt", "float", "ue8m0")
        word(settings, "expert_dtype", "fp8")
        word(settings, "activation_scheme", "dynamic", "static")
        self._names_blocks = "weight_block_size" in settings
        self._block = settings.value("weight_block_size", tuple[_Side, _Side] | None, (128, 128))

    def derive(self, raw: RawTensors, module: str) -> TensorRef:
        # Despite its name, `weight_scale_inv` multiplies, as `weight_scale` does.
        inverse, plain = f"{module}.weight_scale_inv", f"{module}.weight_scale"
        if shard := _SHARD.fullmatch(module):  # A table's shards share one scale.
            return fp8_ref(raw, module, quantizes_inputs=False, scale=f"{shard[1]}.weight_scale")
        if plain in raw.left and not (self._names_blocks and self._block):
            return fp8_ref(raw, module, quantizes_inputs=True)
        if self._block is None:
            return fp8_ref(raw, module, quantizes_inputs=True, scale=inverse)
        codes = raw.take(f"{module}.weight", (STORED_TYPE,))
        grid = tuple(-(-size // side) for size, side in zip(codes.shape, self._block, strict=True))
        scales = raw.take(inverse, FLOATS + POWERS, grid)
        place = codes.name, codes.path, codes.offset, codes.nbytes
        return BlockFp8Ref(*place, "block_fp8", codes.shape, scales=scales, block=self._block)
