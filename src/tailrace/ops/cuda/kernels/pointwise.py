"""Kernels in which a column depends on a few others. A program takes PIECE columns of one row of y."""

import triton
import triton.language as tl

from tailrace.ops.cuda.kernels.common import Block, Pointer, Scalar, sigmoid


@triton.jit
def _columns(PIECE: tl.constexpr) -> Block:
    return tl.program_id(1) * PIECE + tl.arange(0, PIECE)


@triton.jit
def _read(x: Pointer, stride: Scalar, column: Block, present: Block) -> Block:
    return tl.load(x + tl.program_id(0).to(tl.int64) * stride + column, present, 0.0).to(tl.float32)


@triton.jit
def _write(y: Pointer, stride: Scalar, column: Block, present: Block, values: Block) -> None:
    tl.store(y + tl.program_id(0).to(tl.int64) * stride + column, values.to(y.dtype.element_ty), present)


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
    column = _columns(PIECE)
    present = column < width
    total = _read(a, a_stride, column, present) + _read(b, b_stride, column, present)
    _write(y, y_stride, column, present, total)


@triton.jit
def scale(
    y: Pointer,
    y_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    factor: Scalar,
    width: Scalar,
    PIECE: tl.constexpr,
) -> None:
    column = _columns(PIECE)
    _write(y, y_stride, column, column < width, _read(x, x_stride, column, column < width) * factor)


@triton.jit
def concatenate(
    y: Pointer,
    y_stride: Scalar,
    a: Pointer,
    a_stride: Scalar,
    b: Pointer,
    b_stride: Scalar,
    split: Scalar,
    width: Scalar,
    PIECE: tl.constexpr,
) -> None:
    column = _columns(PIECE)
    left = _read(a, a_stride, column, column < split)
    right = _read(b, b_stride, column - split, (column >= split) & (column < width))
    _write(y, y_stride, column, column < width, tl.where(column < split, left, right))


@triton.jit
def overlay(
    y: Pointer,
    y_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    rows: Pointer,
    rows_stride: Scalar,
    flags: Pointer,
    flags_stride: Scalar,
    width: Scalar,
    PIECE: tl.constexpr,
) -> None:
    column = _columns(PIECE)
    present, is_covered = column < width, _read(flags, flags_stride, tl.arange(0, 1), True) != 0
    cover = _read(rows, rows_stride, column, present & is_covered)
    _write(y, y_stride, column, present, tl.where(is_covered, cover, _read(x, x_stride, column, present)))


@triton.jit
def gated(
    y: Pointer,
    y_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    by: Pointer,
    by_stride: Scalar,
    IS_SILU: tl.constexpr,
    width: Scalar,
    PIECE: tl.constexpr,
) -> None:
    column = _columns(PIECE)
    present = column < width
    logits = _read(by, by_stride, column, present)
    values = _read(x, x_stride, column, present) * sigmoid(logits)
    _write(y, y_stride, column, present, values * logits if IS_SILU else values)


@triton.jit
def mix_streams(
    y: Pointer,
    y_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    logits: Pointer,
    logits_stride: Scalar,
    COUNT: tl.constexpr,
    width: Scalar,
    PIECE: tl.constexpr,
) -> None:
    column = _columns(PIECE)
    present, total = column < width, tl.zeros([PIECE], tl.float32)
    for stream in tl.static_range(COUNT):
        own = stream * width + column
        total += _read(x, x_stride, own, present) * sigmoid(_read(logits, logits_stride, own, present))
    _write(y, y_stride, column, present, total / COUNT)


@triton.jit
def spread(
    y: Pointer,
    y_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    logits: Pointer,
    logits_stride: Scalar,
    onto: Pointer,
    onto_stride: Scalar,
    factor: Scalar,
    width: Scalar,
    PIECE: tl.constexpr,
) -> None:
    """The grid's third axis is the run, and `width` is x's. `onto` may be None."""
    column, run = _columns(PIECE), tl.program_id(2)
    present = column < width
    values = factor * sigmoid(_read(logits, logits_stride, run, True)) * _read(x, x_stride, column, present)
    if onto is not None:
        values += _read(onto, onto_stride, run * width + column, present)
    _write(y, y_stride, run * width + column, present, values)


@triton.jit
def sum_choices(
    y: Pointer,
    y_stride: Scalar,
    outputs: Pointer,
    outputs_stride: Scalar,
    choices: Pointer,
    choices_stride: Scalar,
    COUNT: tl.constexpr,
    width: Scalar,
    PIECE: tl.constexpr,
) -> None:
    """A row of `outputs` has those of the token's COUNT experts, which are added in that order."""
    column = _columns(PIECE)
    present, total = column < width, tl.zeros([PIECE], tl.float32)
    for choice in tl.static_range(COUNT):
        share = _read(choices, choices_stride, COUNT + choice, True)
        total += share * _read(outputs, outputs_stride, choice * width + column, present)
    _write(y, y_stride, column, present, total)
