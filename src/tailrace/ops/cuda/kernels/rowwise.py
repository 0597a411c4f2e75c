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
    values = load_weights(codes, scales, offsets, code_width, scale_width, token, piece, BITS, PIECE, False)
    if channel_scales is not None:
        values = values.to(tl.float32) * tl.load(channel_scales + token)[:, None]
    column = piece * PIECE + tl.arange(0, PIECE)[None, :]
    tl.store(y + row * y_stride + column, values.to(y.dtype.element_ty), column < width)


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
def add(
    y: Pointer,
    y_stride: Scalar,
    a: Pointer,
    a_stride: Scalar,
    b: Pointer,
    b_stride: Scalar,
    width: Scalar,
    PIECE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    present = column < width
    total = tl.load(a + row * a_stride + column, present).to(tl.float32)
    total += tl.load(b + row * b_stride + column, present).to(tl.float32)
    tl.store(y + row * y_stride + column, total.to(y.dtype.element_ty), present)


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
    normed = values * scale[:, None] * tl.load(weight + within, within < SIZE)
    tl.store(places, normed.to(y.dtype.element_ty), present)


@triton.jit
def round_rows(
    codes: Pointer, scales: Pointer, x: Pointer, x_stride: Scalar, width: Scalar, PADDED: tl.constexpr
) -> None:
    """To FP8, with a scale for each row."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    rounded, largest = to_fp8(tl.load(x + row * x_stride + column, column < width, 0.0).to(tl.float32))
    tl.store(codes + row * width + column, rounded, column < width)
    tl.store(scales + row + tl.arange(0, 1), largest / FP8_MAX)
