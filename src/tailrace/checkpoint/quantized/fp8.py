"""FP8 weights with a scale for the tensor, for each channel or for each block."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.quantized.raw import (
    FLOATS,
    RawTensors,
    look_up,
    mapped,
    require,
    section,
    to_half,
    word,
)
from tailrace.checkpoint.tensor import ExpandingRef, TensorRef
from tailrace.errors import CheckpointError

STORED_TYPE = "F8_E4M3"
POWERS = ("F8_E8M0", "U8")
"""Types of scale whose byte is a power of two's exponent, plus 127."""

_Side = Annotated[int, Meta(ge=1, le=2**30)]
_SHARD = re.compile(r"(.*)\.shard_[0-9]+")
# The indices of so many weights stay in the processor's cache.
_PIECE_WEIGHTS = 2**16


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


@dataclass(frozen=True, kw_only=True)
class Fp8Columns(Fp8Ref):
    """One rank's columns. They stay FP8, which a GPU multiplies as they are."""

    codes: TensorRef
    first_column: int

    def rows(self, start: int, stop: int) -> Self:
        return replace(super().rows(start, stop), codes=self.codes.rows(start, stop))

    def stored(self) -> NDArray[np.uint8]:
        return np.array(stored_rows(self.codes)[:, self.first_column :][:, : self.shape[1]])


def stored_rows(matrix: TensorRef) -> NDArray[np.uint8]:
    """Mapped where it can be, so that the other ranks' columns are never copied."""
    if type(matrix) not in (TensorRef, Fp8Ref) or matrix.interleaved_head_dim:
        return matrix.stored()
    return mapped(matrix, "u1")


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
        if shard := _SHARD.fullmatch(module):  # An embedding's shards share one scale.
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


class ModelOpt:
    marks: tuple[str, ...] = ("weight_scale", STORED_TYPE)

    def __init__(self, settings: Settings) -> None:
        if "quantization" in settings:  # As in hf_quant_config.json.
            settings = section(settings, "quantization")
        # Null means that only the KV cache was calibrated.
        name = settings.value("quant_algo", str | None)
        require(
            settings.origin, "quant_algo", name and name.upper(), None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN"
        )

    def derive(self, raw: RawTensors, module: str) -> TensorRef:
        return fp8_ref(raw, module, quantizes_inputs=True)
