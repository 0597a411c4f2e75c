"""Packs and quantizes weights, on the GPU, into the layouts that `kernels/matmul.py` reads."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.checkpoint.scaled import FP8_BLOCK, NVFP4_BLOCK, Scaled, scaled_floats
from tailrace.checkpoint.tensor import SCALED_FORMATS, as_floats
from tailrace.errors import CheckpointError
from tailrace.ops.cuda.cache import FP8
from tailrace.ops.cuda.kernels.gguf_blocks import LAYOUTS
from tailrace.ops.cuda.kernels.matmul import MXFP4_BITS

GROUP = 32
CODE_BITS = {"q8_0": 8, "q4_0": 4, "q4_1": 4, "mxfp4": 4}
PACKED_FORMATS = (*CODE_BITS, *SCALED_FORMATS, *LAYOUTS)


class Packed(NamedTuple):
    """A packed matrix. Each tensor has one row for each output channel. FP8 is stored as bytes."""

    codes: Tensor
    scales: Tensor | None = None
    offsets: Tensor | None = None
    channel_scales: Tensor | None = None


def layout(format: str, inputs: int) -> list[tuple[int, torch.dtype] | None]:
    """The width and the type of each field of `Packed`."""
    if format == "fp8":
        return [(inputs, torch.uint8), None, None, (1, torch.float32)]
    if format == "block_fp8":
        return [(inputs, torch.uint8), (-(-inputs // FP8_BLOCK), torch.float32), None, None]
    if format == "nvfp4":
        return [(inputs // 2, torch.uint8), (inputs // NVFP4_BLOCK, torch.uint8), None, (1, torch.float32)]
    if block := LAYOUTS.get(format):
        count, codes = inputs // block.inputs, block.stop - block.start
        return [(count * codes, torch.uint8), (count * (block.size - codes), torch.uint8), None, None]
    if format not in CODE_BITS:
        return [(inputs, getattr(torch, format)), None, None, None]
    groups = -(-inputs // GROUP)
    if format == "mxfp4":  # Rows of scales are padded, since only aligned ones can be prefetched.
        return [(groups * 4, torch.int32), (-(-groups // 16) * 16, torch.uint8), None, (1, torch.float32)]
    scales = (groups, torch.float16)
    return [
        (groups * 4 * CODE_BITS[format], torch.uint8),
        scales,
        scales if format == "q4_1" else None,
        None,
    ]


@cache
def codebook(format: str) -> NDArray[np.int8] | None:
    """The values that an IQ type's codes stand for."""
    if not format.startswith("iq"):
        return None
    from gguf import quants

    if format.startswith("iq4"):
        return np.array(quants.IQ4_NL.kvalues, np.int8)
    kind = getattr(quants, format.upper())
    kind.init_grid()
    return np.array(kind.grid, np.int8).ravel()


def from_scaled(arrays: Scaled, format: str, upload: Callable[[NDArray[Any]], Tensor]) -> Packed:
    """FP8 with a scale for each row can become block FP8, whose kernel needs no FP8 in the GPU."""
    codes, scales, block_scales = (
        None if each is None else upload(np.array(each, order="C")) for each in arrays
    )
    assert codes is not None and scales is not None
    if format != "block_fp8":
        return Packed(codes, block_scales, channel_scales=scales)
    if (codes & 0x7F == 0x7F).any():  # That kernel would read E4M3's NaN as a number.
        raise CheckpointError("Cannot load the weights: a weight is not finite.")
    return Packed(codes, scales.expand(-1, -(-codes.shape[1] // FP8_BLOCK)))


def from_blocks(stored: Tensor, format: str) -> Packed:
    """From GGUF's blocks: a scale, perhaps an offset, and codes."""
    if block := LAYOUTS.get(format):
        blocks = stored.view(len(stored), -1, block.size)
        headers = torch.cat([blocks[..., : block.start], blocks[..., block.stop :]], -1)
        return Packed(blocks[..., block.start : block.stop].flatten(1), headers.flatten(1))
    if format == "mxfp4":
        return _from_mxfp4(stored.view(len(stored), -1, 17))
    header = 4 if format == "q4_1" else 2
    blocks = stored.view(len(stored), -1, header + 4 * CODE_BITS[format])
    halves, codes = blocks[..., :header].contiguous().view(torch.float16), blocks[..., header:]
    codes = codes ^ 0x80 if format == "q8_0" else _pair_up(torch.cat([codes & 15, codes >> 4], -1))
    return Packed(codes.flatten(1), halves[..., 0], halves[..., 1] if format == "q4_1" else None)


def from_floats(values: Tensor, format: str) -> Packed:
    """Converts or quantizes float weights. The integer formats match llama.cpp's quantizer."""
    if format not in PACKED_FORMATS:
        converted = values.to(getattr(torch, format))
        if format == "float16" and (converted.isinf() & values.isfinite()).any():
            raise CheckpointError("Cannot load the weights: a weight is too large for float16.")
        return Packed(converted)
    # Divisors are tensors, because on a GPU torch would multiply by a number's reciprocal.
    values = values.float()
    if format == "fp8":
        scales = (values.abs().amax(1, keepdim=True) / values.new_full((), torch.finfo(FP8).max)).clamp(
            min=1e-30
        )
        return Packed((values / scales).to(FP8).view(torch.uint8), channel_scales=_finite(scales))

    groups = torch.nn.functional.pad(values, (0, -values.shape[1] % GROUP)).view(len(values), -1, GROUP)
    extremes = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    # In q4_0, the value of largest magnitude maps to -8.
    scales = extremes / -8 if format == "q4_0" else extremes.abs() / extremes.new_full((), 127)
    scaled = groups * torch.where(scales.abs() > 1e-30, 1 / scales, 0)
    if format == "q4_0":
        codes = _pair_up((scaled + 8.5).clamp(max=15).to(torch.uint8))
    else:
        codes = ((scaled + scaled.sign() * 0.49999997).trunc() + 128).to(torch.uint8)  # ties away from zero
    return Packed(codes.flatten(1), _finite(scales[..., 0].half()))


def to_floats(packed: Packed, format: str, dtype: torch.dtype) -> Tensor:
    """On the host, the values that a kernel uses with activations of `dtype`. Rows keep their padding."""
    codes, scales, offsets, channel_scales = packed
    if scales is None:
        values = (codes.view(FP8) if format == "fp8" else codes).float()
    elif block := LAYOUTS.get(format):
        body = codes.view(len(codes), -1, block.stop - block.start)
        headers = scales.view(*body.shape[:2], -1)
        stored = torch.cat([headers[..., : block.start], body, headers[..., block.start :]], -1).flatten(1)
        values = (
            torch.from_numpy(as_floats(stored.numpy().ravel(), format)).view(len(codes), -1).to(dtype).float()
        )
    elif format == "block_fp8":
        values = torch.from_numpy(scaled_floats(Scaled(codes.numpy(), scales.numpy()))).to(dtype).float()
    elif format == "nvfp4":
        ones = np.ones((len(codes), 1), np.float32)
        values = torch.from_numpy(scaled_floats(Scaled(codes.numpy(), ones, scales.numpy())))
    elif format == "mxfp4":
        halves = codes.view(torch.int16).view(len(codes), -1, 8).int()
        quarters = [sum((halves >> at & 1) << bit for bit, at in enumerate(each)) for each in MXFP4_BITS]
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
        groups = torch.cat([magnitudes, -magnitudes])[torch.cat(quarters, -1)]  # type: ignore[arg-type]
        values = (groups * torch.exp2(scales[:, : groups.shape[1], None] - 253.0)).to(dtype).float()
    else:
        if CODE_BITS[format] == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1)
        zero = 2 ** (CODE_BITS[format] - 1) if offsets is None else 0
        groups = (codes.view(len(codes), -1, GROUP).float() - zero) * scales[..., None]
        values = (groups if offsets is None else groups + offsets[..., None]).to(dtype).float()
    return values.flatten(1) * (1 if channel_scales is None else channel_scales)


def _from_mxfp4(blocks: Tensor) -> Packed:
    """Repacks MXFP4. The kernel decodes values 2^126 too small, and the group scales compensate.

    An exponent that would then overflow is moved to the channel's scale.
    """
    exponents, codes = blocks[..., 0].int(), blocks[..., 1:]
    excess = (exponents.amax(1, keepdim=True) - 128).clamp(min=0)
    scales = (exponents + 126 - excess).clamp(min=0).to(torch.uint8)
    codes = torch.cat([codes & 15, codes >> 4], -1).view(len(blocks), -1, 4, 8).short()
    halves = torch.zeros_like(codes[:, :, 0])
    for quarter, places in enumerate(MXFP4_BITS):
        for bit, place in enumerate(places):
            halves |= (codes[:, :, quarter] >> bit & 1) << place
    return Packed(
        halves.flatten(1).view(torch.int32),
        torch.nn.functional.pad(scales, (0, -scales.shape[1] % 16)),
        channel_scales=((excess + 127) << 23).view(torch.float32),
    )


def _pair_up(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _finite(scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise CheckpointError("Cannot load the weights: a weight is not finite, or too large for its format.")
    return scales
