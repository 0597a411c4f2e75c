"""Reads a tile of weights in any format.

`codes` is [channel, input]: floats, FP8, unsigned bytes, or nibbles with the even input in the low one.
Integers have a scale, and perhaps an offset, for each 32 inputs; without an offset they are centred.
MXFP4's nibbles are floats, and its scales are bytes: the exponent fields of float32s.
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
def _four_bit_floats(pairs: Block) -> Block:
    """2^-126 of their values: the sign moves to a float32's, and the rest to the foot of its exponent."""
    SIGN_AND_REST: tl.constexpr = 0x81C00000 - 2**32
    wide = pairs.to(tl.int32)
    return (tl.interleave(wide << 28, wide << 24) >> 6 & SIGN_AND_REST).to(tl.float32, bitcast=True)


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
    stored = _columns(codes, channels, code_width, step, DEPTH // 2 if BITS == 4 else DEPTH, WHOLE)
    if BITS == 0:
        weights = stored
    else:
        factors = _columns(scales, channels, scale_width, step, DEPTH // GROUP, WHOLE)
        if scales.dtype.element_ty == tl.uint8:
            weights = _four_bit_floats(stored)
            factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        else:
            if BITS == 4:
                stored = tl.interleave(stored & 15, stored >> 4)
            # As the low bits of 2^23 an integer is a float already, and a conversion is eight times slower.
            ZERO: tl.constexpr = 8388608.0 + (2 ** (BITS - 1) if offsets is None else 0)
            weights = (stored.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - ZERO
        groups = tl.reshape(weights, [channels.shape[0], DEPTH // GROUP, GROUP])
        groups *= factors.to(tl.float32)[:, :, None]
        if offsets is not None:
            shifts = _columns(offsets, channels, scale_width, step, DEPTH // GROUP, WHOLE)
            groups += shifts.to(tl.float32)[:, :, None]
        weights = tl.reshape(groups, [channels.shape[0], DEPTH])
    return weights
