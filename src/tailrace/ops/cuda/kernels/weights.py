"""Reads a tile of weights in any format.

`codes` is [channel, input]: floats, FP8, unsigned bytes, or nibbles with the even input in the low one.
Integers have a scale, and perhaps an offset, for each 32 inputs; without an offset they are centred.
"""

import triton
import triton.language as tl

from tailrace.ops.cuda.kernels.common import Block, Pointer, Scalar

GROUP = tl.constexpr(32)


@triton.jit
def _columns(
    table: Pointer, channels: Block, width: Scalar, step: Scalar, COUNT: tl.constexpr, WHOLE: tl.constexpr
) -> Block:
    columns = step * COUNT + tl.arange(0, COUNT)[None, :]
    places = table + channels[:, None].to(tl.int64) * width + columns
    return tl.load(places) if WHOLE else tl.load(places, columns < width, 0.0)


@triton.jit
def load_weights(
    codes: Pointer,
    scales: Pointer,
    offsets: Pointer,
    code_width: Scalar,
    scale_width: Scalar,
    channels: Block,
    step: Scalar,
    BITS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> Block:
    """The `step`th run of DEPTH inputs. BITS is 0 for floats and FP8, which come as they are stored."""
    if BITS == 4:
        pairs = _columns(codes, channels, code_width, step, DEPTH // 2, WHOLE)
        weights = tl.interleave(pairs & 15, pairs >> 4)
    else:
        weights = _columns(codes, channels, code_width, step, DEPTH, WHOLE)
    if BITS > 0:
        # As the low bits of 2^23 an integer is a float already, and a conversion is eight times slower.
        ZERO: tl.constexpr = 8388608.0 + (2 ** (BITS - 1) if offsets is None else 0)
        weights = (weights.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - ZERO
        groups = tl.reshape(weights, [channels.shape[0], DEPTH // GROUP, GROUP])
        groups *= _columns(scales, channels, scale_width, step, DEPTH // GROUP, WHOLE).to(tl.float32)[
            :, :, None
        ]
        if offsets is not None:
            shifts = _columns(offsets, channels, scale_width, step, DEPTH // GROUP, WHOLE)
            groups += shifts.to(tl.float32)[:, :, None]
        weights = tl.reshape(groups, [channels.shape[0], DEPTH])
    return weights
