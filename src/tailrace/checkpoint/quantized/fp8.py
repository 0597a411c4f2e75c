"""FP8 weights with a scale for the tensor, for each channel or for each block."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.quantized.fp4 import mxfp4_ref
from tailrace.checkpoint.quantized.raw import (
    E4M3,
    FLOATS,
    POWERS,
    Exclusions,
    Form,
    RawTensors,
    mapped,
    read_scales,
    to_half,
    word,
)
from tailrace.checkpoint.scaled import E4M3_VALUES, FP8_BLOCK, Scaled, ScaledRef, scaled_row_bytes
from tailrace.checkpoint.tensor import ExpandingRef, TensorRef

_Side = Annotated[int, Meta(ge=1, le=2**30)]
Block: TypeAlias = tuple[_Side, _Side]
"""The outputs and the inputs that share a scale."""

_SHARD = re.compile(r"(.*)\.shard_[0-9]+")
# The indices of so many weights stay in the processor's cache.
_PIECE_WEIGHTS = 2**16
_LARGEST = 448


def scaled_values(scales: TensorRef, dtype: str) -> NDArray[Any]:
    """[scale, 256]: what each byte stands for."""
    values = read_scales(scales)
    if dtype == "float16":
        to_half(values * _LARGEST, scales)
    return (values[:, None] * E4M3_VALUES).astype(dtype)


@dataclass(frozen=True, kw_only=True)
class Fp8Ref(ScaledRef):
    """A weight is its byte's value times its block's scale. A block may be a row, or the whole matrix."""

    codes: TensorRef
    scales: TensorRef
    """[blocks of outputs, blocks of inputs]. The last blocks may be smaller than the others."""
    block: Block
    quantizes_inputs: bool = False
    """Whether a GPU that can do so rounds the activations to FP8 too, as the checkpoint was made to run."""
    is_transposed: bool = False
    """If so, its rows are the columns of `codes`."""

    def window(self, rows: range, columns: range) -> Scaled:
        # The scales are spread out to one for each row, and for each 128 inputs if the format has blocks.
        starts = columns[::FP8_BLOCK] if self.dtype == "block_fp8" else columns[:1]
        outputs, inputs = (starts, rows) if self.is_transposed else (rows, starts)
        bands, across = (
            np.arange(each.start, each.stop, each.step) // side
            for each, side in zip((outputs, inputs), self.block, strict=True)
        )
        first, stop = (int(bands[0]), int(bands[-1]) + 1) if len(bands) else (0, 0)
        grid = read_scales(self.scales.rows(first, stop)).reshape(stop - first, self.scales.shape[1])
        codes, scales = mapped(self.codes, "u1"), grid[bands - first][:, across]
        if self.is_transposed:
            codes, scales = codes.T, scales.T
        return Scaled(codes[rows.start : rows.stop, columns.start : columns.stop], scales)

    def transposed(self) -> Self | None:
        """None if the result's rows would not have a scale for each 128 inputs, or one for all."""
        inputs, rows = self.shape
        has_one_scale = self.scales.shape == (1, 1) and self.dtype == "fp8"
        has_blocks = self.dtype == "block_fp8" and self.block[0] % FP8_BLOCK == 0
        is_aligned = has_blocks and self.first_row % FP8_BLOCK == 0
        if self.is_transposed or not (has_one_scale or is_aligned):
            return None
        return replace(
            self,
            shape=(rows, inputs),
            nbytes=rows * scaled_row_bytes(self.dtype, inputs),
            first_row=self.first_column,
            first_column=self.first_row,
            is_transposed=True,
        )

    def largest(self) -> float:
        """No weight's magnitude is above this."""
        return float(np.abs(read_scales(self.scales)).max()) * _LARGEST


@dataclass(frozen=True, kw_only=True)
class BlockFp8Ref(ExpandingRef):
    """FP8 in blocks whose width is no multiple of 128, which no kernel reads. `stored()` gives the bytes."""

    scales: TensorRef
    """Of the whole matrix, whose last blocks may be smaller than the others."""
    block: Block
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

    def largest(self) -> float:
        return float(np.abs(read_scales(self.scales)).max()) * _LARGEST


def grid_of(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return tuple(-(-size // side) for size, side in zip(shape, block, strict=True))


def fp8_of(
    codes: TensorRef, scales: TensorRef, format: str, block: Block, quantizes_inputs: bool = False
) -> TensorRef:
    (rows, inputs), where = codes.shape, (codes.name, codes.path, codes.offset)
    scales = replace(scales, shape=grid_of(codes.shape, block))
    if format == "block_fp8" and block[1] % FP8_BLOCK:
        return BlockFp8Ref(*where, codes.nbytes, format, codes.shape, scales=scales, block=block)
    place = *where, rows * scaled_row_bytes(format, inputs), format, codes.shape
    return Fp8Ref(*place, codes=codes, scales=scales, block=block, quantizes_inputs=quantizes_inputs)


def fp8_ref(raw: RawTensors, module: str, *, quantizes_inputs: bool, scale: str | None = None) -> TensorRef:
    """With a scale for the tensor or for each row."""
    codes = raw.take(f"{module}.weight", (E4M3,))
    rows, inputs = codes.shape
    shapes = (), (1,), (1, 1), (1, 1, 1), (rows,), (rows, 1)
    scales = raw.take(scale or f"{module}.weight_scale", FLOATS, *shapes)
    height = 1 if scales.shape[:1] == (rows,) else rows
    return fp8_of(codes, scales, "fp8", (height, inputs), quantizes_inputs)


def block_fp8_ref(raw: RawTensors, module: str, block: Block, scale: str) -> TensorRef:
    codes = raw.take(f"{module}.weight", (E4M3,))
    bands, across = grid_of(codes.shape, block)
    scales = raw.take(scale, FLOATS + POWERS, (bands, across), (bands, 1, across, 1))
    return fp8_of(codes, scales, "block_fp8", block)


class Fp8:
    """The method `fp8` of transformers, in which DeepSeek, Qwen, Mistral and others publish."""

    marks: tuple[str, ...] = ("weight_scale_inv", E4M3, "I8")

    def __init__(self, settings: Settings) -> None:
        word(settings, "fmt", "e4m3", "float8_e4m3fn")
        word(settings, "scale_fmt", "float", "ue8m0")
        word(settings, "activation_scheme", "dynamic", "static")
        self._has_fp4_experts = word(settings, "expert_dtype", "fp8", "fp4") == "fp4"
        self._names_blocks = "weight_block_size" in settings
        self._block: Block | None = settings.value("weight_block_size", Block | None, (128, 128))
        self._excluded = Exclusions(settings, "modules_to_not_convert", "ignored_layers", always=["lm_head"])

    def derive(self, raw: RawTensors, module: str) -> TensorRef:
        # Despite its name, `weight_scale_inv` multiplies, as the others do.
        inverse, plain = f"{module}.weight_scale_inv", f"{module}.weight_scale"
        others = (name for leaf in ("scale", "qscale_weight") if (name := f"{module}.{leaf}") in raw.left)
        scale = inverse if inverse in raw.left else next(others, inverse)
        if shard := _SHARD.fullmatch(module):  # An embedding's shards share one scale.
            return fp8_ref(raw, module, quantizes_inputs=False, scale=f"{shard[1]}.weight_scale")
        if raw.type_of(f"{module}.weight") == "I8":  # DeepSeek-V4's experts, with two codes in each byte.
            return mxfp4_ref(raw, module, f"{module}.weight", scale)
        if plain in raw.left and not (self._names_blocks and self._block):
            return fp8_ref(raw, module, quantizes_inputs=True)
        if self._block is None:
            return fp8_ref(raw, module, quantizes_inputs=True, scale=scale)
        return block_fp8_ref(raw, module, self._block, scale)

    def form_of(self, module: str) -> Form | None:
        if module in self._excluded:
            return None
        if self._has_fp4_experts and ".experts." in module:
            return Form("mxfp4")
        return Form("block_fp8", self._block) if self._names_blocks and self._block else Form("fp8")
