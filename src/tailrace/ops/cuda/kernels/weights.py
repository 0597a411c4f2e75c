"""Reads a tile of weights in any format.

`codes` is [channel, input]: floats, FP8, unsigned bytes, or nibbles with the even input in the low one.
Integers have a scale, and perhaps an offset, for each 32 inputs; without an offset they are centred.

MXFP4 has four int32 words to a group, and a byte for its scale: a float's exponent field. Half h of word t
holds inputs 8j + 2t + h for j from 0 to 3, which are those that a tensor core wants from one thread. Their
bits are at MXFP4_BITS, so that a shift and a mask make two bfloat16s, each 2^-126 of its code's value.
"""

import triton
import triton.language as tl

from tailrace.ops.cuda.kernels.common import Block, Pointer, Scalar

GROUP = tl.constexpr(32)
MXFP4_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))
"""For each j, where the code's bits lie in the half, from its lowest to its sign."""


@triton.jit
def _columns(
    table: Pointer, channels: Block, width: Scalar, step: Scalar, COUNT: tl.constexpr, WHOLE: tl.constexpr
) -> Block:
    columns = step * COUNT + tl.arange(0, COUNT)[None, :]
    places = table + channels[:, None].to(tl.int64) * width + columns
    return tl.load(places) if WHOLE else tl.load(places, columns < width, 0.0)


@triton.jit
def _scaled_pair(pair: Block, exponents: Block, KIND: tl.constexpr) -> Block:
    """The two bfloat16s of each word times the scale, along a new last axis. Both ways are exact."""
    if tl.bfloat16 == KIND:
        # One instruction for the pair. Ampere has no plain product, and adding -0 changes nothing.
        pair = tl.inline_asm_elementwise(
            "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }",
            "=r,r,r",
            [pair, exponents * 0x00800080],
            tl.int32,
            is_pure=True,
            pack=1,
        )
        halves = tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(KIND, bitcast=True)
    else:
        factors = (exponents << 23).to(tl.float32, bitcast=True)
        low, high = (pair << 16).to(tl.float32, bitcast=True), (pair & -0x10000).to(tl.float32, bitcast=True)
        halves = tl.join(low * factors, high * factors).to(KIND)
    return halves


@triton.jit
def _from_mxfp4(words: Block, exponents: Block, KIND: tl.constexpr) -> Block:
    SIGNS: tl.constexpr = 0x80008000 - 2**32
    CODES: tl.constexpr = SIGNS | 0x01C001C0
    CHANNELS: tl.constexpr = exponents.shape[0]
    GROUPS: tl.constexpr = exponents.shape[1]
    words, exponents = tl.reshape(words, [CHANNELS, GROUPS, 4]), exponents.to(tl.int32)[:, :, None]
    scattered = (words << 1 & SIGNS) | (words >> 5 & 0x01000100) | (words >> 4 & 0x00C000C0)
    even = tl.join(
        _scaled_pair(words & CODES, exponents, KIND), _scaled_pair(words << 6 & CODES, exponents, KIND)
    )
    odd = tl.join(_scaled_pair(words << 3 & CODES, exponents, KIND), _scaled_pair(scattered, exponents, KIND))
    # From [channel, group, t, h, j // 2, j % 2].
    return tl.reshape(tl.permute(tl.join(even, odd), [0, 1, 4, 5, 2, 3]), [CHANNELS, GROUPS * GROUP])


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
    KIND: tl.constexpr,
) -> Block:
    """The `step`th run of DEPTH inputs, for use as KIND. Floats and FP8 have BITS 0, and come as stored."""
    PER_NUMBER: tl.constexpr = codes.dtype.element_ty.primitive_bitwidth // BITS if BITS else 1
    stored = _columns(codes, channels, code_width, step, DEPTH // PER_NUMBER, WHOLE)
    if BITS == 0:
        weights = stored
    elif PER_NUMBER == 8:
        weights = _from_mxfp4(
            stored, _columns(scales, channels, scale_width, step, DEPTH // GROUP, WHOLE), KIND
        )
    else:
        if BITS == 4:
            stored = tl.interleave(stored & 15, stored >> 4)
        # As the low bits of 2^23 an integer is a float already, and a conversion is eight times slower.
        ZERO: tl.constexpr = 8388608.0 + (2 ** (BITS - 1) if offsets is None else 0)
        weights = (stored.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - ZERO
        groups = tl.reshape(weights, [channels.shape[0], DEPTH // GROUP, GROUP])
        factors = _columns(scales, channels, scale_width, step, DEPTH // GROUP, WHOLE)
        groups *= factors.to(tl.float32)[:, :, None]
        if offsets is not None:
            shifts = _columns(offsets, channels, scale_width, step, DEPTH // GROUP, WHOLE)
            groups += shifts.to(tl.float32)[:, :, None]
        weights = tl.reshape(groups, [channels.shape[0], DEPTH])
    return weights
