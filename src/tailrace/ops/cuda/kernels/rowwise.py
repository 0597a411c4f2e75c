"""Kernels with one program for each row, or for each piece of one."""

import triton
import triton.language as tl

from tailrace.ops.cuda.kernels.common import FP8_MAX, Pointer, Scalar, to_fp8
from tailrace.ops.cuda.kernels.weights import load_weights


@triton.jit
def embed(
    y: Pointer,
    y_stride: Scalar,
    history: Pointer,
    history_stride: Scalar,
    positions: Pointer,
    slots: Pointer,
    codes: Pointer,
    scales: Pointer,
    offsets: Pointer,
    code_width: Scalar,
    scale_width: Scalar,
    channel_scales: Pointer,
    width: Scalar,
    BITS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """The ids come from `history`, [slot, position], so the host need not know the newest."""
    row, piece = tl.program_id(0).to(tl.int64), tl.program_id(1)
    place = tl.load(slots + row).to(tl.int64) * history_stride + tl.load(positions + row)
    token = tl.load(history + place + tl.arange(0, 1))
    values = load_weights(
        codes, scales, offsets, code_width, scale_width, token, piece, BITS, PIECE, False, tl.float32
    )
    if channel_scales is not None:
        values = values.to(tl.float32) * tl.load(channel_scales + token)[:, None]
    column = piece * PIECE + tl.arange(0, PIECE)[None, :]
    tl.store(y + row * y_stride + column, values.to(y.dtype.element_ty), column < width)


@triton.jit
def embed_ngrams(
    y: Pointer,
    y_stride: Scalar,
    history: Pointer,
    history_stride: Scalar,
    positions: Pointer,
    slots: Pointer,
    codes: Pointer,
    scales: Pointer,
    offsets: Pointer,
    code_width: Scalar,
    scale_width: Scalar,
    channel_scales: Pointer,
    numbers: Pointer,
    boundary: Scalar,
    width: Scalar,
    LENGTH: tl.constexpr,
    HEADS: tl.constexpr,
    BITS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """A program takes one head. `numbers` is an `NgramHash`'s [multipliers | sizes | offsets], in int64."""
    row, head, piece = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    position = tl.load(positions + row)
    newest = history + tl.load(slots + row).to(tl.int64) * history_stride + position
    code, goes_on = tl.load(newest).to(tl.int64) * tl.load(numbers), position > 0
    for back in tl.static_range(1, LENGTH):
        token = tl.load(newest - back, goes_on, boundary)
        goes_on &= (token != boundary) & (position > back)
        is_part = back <= 1 + head // (HEADS // (LENGTH - 1))
        code ^= tl.where(is_part, token.to(tl.int64) * tl.load(numbers + back), 0)
    entry = (
        code % tl.load(numbers + LENGTH + head) + tl.load(numbers + LENGTH + HEADS + head) + tl.arange(0, 1)
    )
    values = load_weights(
        codes, scales, offsets, code_width, scale_width, entry, piece, BITS, PIECE, False, tl.float32
    )
    if channel_scales is not None:
        values = values.to(tl.float32) * tl.load(channel_scales + entry)[:, None]
    column = piece * PIECE + tl.arange(0, PIECE)[None, :]
    tl.store(y + row * y_stride + head * width + column, values.to(y.dtype.element_ty), column < width)


@triton.jit
def gather(
    y: Pointer,
    y_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    wanted: Pointer,
    width: Scalar,
    PIECE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    values = tl.load(x + tl.load(wanted + row).to(tl.int64) * x_stride + column, column < width)
    tl.store(y + row * y_stride + column, values, column < width)


@triton.jit
def rms_norm(
    y: Pointer,
    y_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    residual: Pointer,
    residual_stride: Scalar,
    weight: Pointer,
    epsilon: Scalar,
    width: Scalar,
    WEIGHTS: tl.constexpr,
    SIZE: tl.constexpr,
    RUNS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Normalizes each run of SIZE columns. With a residual, y is [x + residual | its norm]."""
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    column = (tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]) * SIZE + within
    present = (within < SIZE) & (column < width)
    places = y + row * y_stride + column
    values = tl.load(x + row * x_stride + column, present, 0.0)
    if residual is not None:
        other = tl.load(residual + row * residual_stride + column, present, 0.0)
        values = (values.to(tl.float32) + other.to(tl.float32)).to(y.dtype.element_ty)
        tl.store(places, values, present)
        places += width
    values = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)
    own = within if WEIGHTS == SIZE else column % WEIGHTS
    normed = values * scale[:, None] * tl.load(weight + own, within < SIZE)
    tl.store(places, normed.to(y.dtype.element_ty), present)


@triton.jit
def layer_norm(
    y: Pointer,
    y_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    weight: Pointer,
    bias: Pointer,
    epsilon: Scalar,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    present = column < WIDTH
    values = tl.load(x + row * x_stride + column, present, 0.0).to(tl.float32)
    centred = tl.where(present, values - tl.sum(values) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + epsilon)
    normed = normed * tl.load(weight + column, present) + tl.load(bias + column, present)
    tl.store(y + row * y_stride + column, normed.to(y.dtype.element_ty), present)


@triton.jit
def agreement(
    y: Pointer,
    y_stride: Scalar,
    a: Pointer,
    a_stride: Scalar,
    b: Pointer,
    b_stride: Scalar,
    SIZE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sums = tl.zeros([PIECE], tl.float32)
    for first in range(0, SIZE, PIECE):
        within = first + tl.arange(0, PIECE)
        left = tl.load(a + row * a_stride + run * SIZE + within, within < SIZE, 0.0).to(tl.float32)
        sums += left * tl.load(b + row * b_stride + run * SIZE + within, within < SIZE, 0.0).to(tl.float32)
    dot = tl.sum(sums) * SIZE**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(dot), 1e-6))
    signed = tl.where(dot > 0, root, tl.where(dot < 0, -root, dot))
    tl.store(y + row * y_stride + run, signed.to(y.dtype.element_ty))


@triton.jit
def round_rows(
    codes: Pointer, scales: Pointer, x: Pointer, x_stride: Scalar, width: Scalar, PADDED: tl.constexpr
) -> None:
    """To FP8, with a scale for each row."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    rounded, largest = to_fp8(tl.load(x + row * x_stride + column, column < width, 0.0).to(tl.float32))
    tl.store(codes + row * width + column, rounded, column < width)
    tl.store(scales + row + tl.arange(0, 1), largest / FP8_MAX)
