"""Compares an instruction set's matmuls and attention with a plain reference, in a few milliseconds.

It runs on the caller's thread alone, so it never waits for a model that is being served.
"""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.tensor import BY_DTYPE, SCALED_FORMATS, as_floats
from tailrace.ops.cpu import _native
from tailrace.ops.cpu.codebooks import native_format
from tailrace.ops.interface import FLOAT_FORMATS, Floats
from tailrace.ops.self_test import Expected, MismatchError, attention, exact_inputs, random_bytes

# The inputs that share a scale when they are quantized to 8 bits, and their largest code.
GROUP, LARGEST_CODE = 32, 127
# With the widest vectors these outputs make four panels, the last of them partial.
OUTPUTS = 103
# Each tile height has code of its own. The last counts take several tiles, and expand the weights first.
FLOAT_ROW_COUNTS, INTEGER_ROW_COUNTS = (*range(1, 13), 37), (*range(1, 8), 16, 19, 33)
DISTINCT_ROWS = 7
# Where the float16 scales lie in a block. Most formats start with their only one.
SCALE_BYTES: dict[str, tuple[int, ...]] = dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), (0, 2))
SCALE_BYTES |= {"q2_k": (80, 82), "q3_k": (108,), "q6_k": (208,), "tq1_0": (52,), "tq2_0": (64,)}
SCALE_BYTES["iq1_m"] = (54,)  # Its scale is spread out, and this word has the top bits.
# Two of FP8's blocks, the second short, and a last group that is half full.
SCALED_INPUTS = 176

# A matmul's tolerance is relative to the product of the two vectors' norms. This one allows for float32 sums.
TOLERANCE = 1e-5
# Some kernels apply the blocks' float scales as integers of 13 bits.
ROUNDED_SCALES_TOLERANCE = 1e-4
# Without VNNI, x86 sums in 16 bits. A row of extreme values then shrinks or grows by up to this share.
EXTREME_ROW_TOLERANCE = 1e-2
# int16 rounds the values and the softmax weights, neither of which it holds exactly.
ATTENTION_TOLERANCE, INT16_ATTENTION_TOLERANCE = 1e-4, 1e-3
# int16 has a whole run and a short one. Its rounding errors are about 1e-5 of the norms, and its step for
# these weights is under 2.5e-4.
INT16_INPUTS, INT16_TOLERANCE, INT16_WEIGHT_STEP = 299, 1e-4, 1.25e-4

HEAD_DIM = 42  # One whole group, and a tail that fills no vector.
# The ends of the steps: a prefill that crosses into the second span of 256, a short chunk, and a decode.
FILLED, STEP_ENDS = 250, (261, 263, 264)
SCORE_SCALE = 1e-4

Check = Callable[[_native.Device, str], None]


def find_fault(
    instruction_set: str, formats: Iterable[str], kv_dtypes: Iterable[str], has_row_attention: bool
) -> str | None:
    """The first mismatch, or None if the set is right for these weight formats and KV types."""
    # Routers and adapters are float32 in any model, and the integer formats' reference relies on it.
    checks: list[tuple[Check, str]] = [(_check_matmul, each) for each in ("float32", *formats)]
    checks.append((_check_gate, "float32"))
    if (_check_matmul, "int16") in checks:  # It is how bfloat16 weights hold their int16 codes.
        checks.append((_check_matmul, "int12"))
    for dtype in kv_dtypes:
        checks += [(_check_paged_attention, dtype), *[(_check_row_attention, dtype)] * has_row_attention]
    return next(filter(None, (_run_once(instruction_set, *each) for each in checks)), None)


@cache
def _run_once(instruction_set: str, check: Check, dtype: str) -> str | None:
    try:
        with np.errstate(all="ignore"):
            check(_native.Device(instruction_set, _native.ThreadPool(1, [])), dtype)
    except MismatchError as error:
        return str(error)
    return None


def _check_matmul(device: _native.Device, format: str) -> None:
    is_int16 = format in ("int16", "int12")
    is_float = is_int16 or format in (*FLOAT_FORMATS, "fp8", "block_fp8")
    stored_format = "bfloat16" if is_int16 else format
    if stored_format in FLOAT_FORMATS:
        inputs = INT16_INPUTS if is_int16 else 75
        stored = _float_weights(stored_format, inputs)
    elif format in SCALED_FORMATS:
        inputs, stored = SCALED_INPUTS, _scaled_weights(format)
    else:
        # Some kernels sum 256 inputs at a time. Where the blocks allow it, a shorter run follows.
        inputs = 256 + BY_DTYPE[format].block_values % 256
        stored = _integer_weights(format, inputs)
    matrix = _load(device, stored, stored_format, format, inputs)
    if stored_format in FLOAT_FORMATS:
        weights = as_floats(stored, stored_format)
    else:  # The code that converts blocks to float32 is scalar, and is no part of any instruction set.
        weights = _embeddings(device, _load(device, stored, format, "float32", inputs))
    slack = TOLERANCE * np.abs(weights, dtype=np.float64) + is_int16 * INT16_WEIGHT_STEP
    Expected(weights.astype(np.float64), slack).require(
        _embeddings(device, matrix), f"the {format} embedding"
    )

    whole, fractional = _activations(inputs, matrix.largest_code)
    # The 8-bit kernels must round the fractions away.
    expected = _matmul(fractional if is_float else whole, weights)
    if is_int16:
        expected.tolerance[:] *= INT16_TOLERANCE / TOLERANCE
    if matrix.rounds_scales:
        expected.tolerance[:] *= ROUNDED_SCALES_TOLERANCE / TOLERANCE
    if not is_float:
        expected.tolerance[-1] += EXTREME_ROW_TOLERANCE * np.abs(expected.values[-1])
    counts = FLOAT_ROW_COUNTS if is_float else INTEGER_ROW_COUNTS
    sources = np.arange(counts[-1]) % DISTINCT_ROWS
    y, expected = np.empty((counts[-1], OUTPUTS), np.float32), expected.take(sources)
    segment = _linear(device, y, fractional[sources], matrix)
    for rows in counts:
        y.fill(np.nan)
        segment.run(rows)
        expected.take(np.s_[:rows]).require(y[:rows], f"the {format} matmul of {rows} row{'s' * (rows > 1)}")


def _check_gate(device: _native.Device, format: str) -> None:
    """The bias and SiLU that follow a matmul are the same code for every format."""
    inputs, rows = 75, 5
    stored, x = _float_weights(format, inputs)[1:], _activations(inputs)[1][:rows] / np.float32(64)
    bias = np.linspace(-2, 2, len(stored), dtype=np.float32)
    sums, slack = _matmul(x, as_floats(stored, format))
    (gate, up), (gate_slack, up_slack) = np.hsplit(sums + bias, 2), np.hsplit(slack, 2)
    expected = Expected(gate / (1 + np.exp(-gate)) * up, 2 * (gate_slack * abs(up) + up_slack * abs(gate)))
    y = np.full(gate.shape, np.nan, np.float32)
    _linear(device, y, x, _load(device, stored, format, format, inputs, bias)).run(rows)
    expected.require(y, "the gated matmul")


def _check_paged_attention(device: _native.Device, dtype: str) -> None:
    length, group = STEP_ENDS[-1], 3
    k, v = (exact_inputs(seed, length, HEAD_DIM, LARGEST_CODE, GROUP) for seed in "kv")
    for each in k, v:  # So that int8 gives different scales to different tokens and groups.
        each[::3, :GROUP] /= 2
    q = np.hstack([np.roll(v, head + 1, axis=0) for head in range(group)]).clip(-64, 64)
    tolerance = INT16_ATTENTION_TOLERANCE if dtype == "int16" else ATTENTION_TOLERANCE
    expected = attention(q, k[:, None], v[:, None], np.arange(FILLED, length), SCORE_SCALE, tolerance)
    format = _native.Format["q8_0" if dtype == "int8" else dtype]
    cache = _native.KvCache(1, 1, HEAD_DIM, format, -(-length // _native.BLOCK))
    settings = {"cache": cache, "layer": 0, "scale": SCORE_SCALE}
    # With a window of one and one query head, filling the cache costs next to nothing.
    _step(device, "paged_attention", 0, FILLED, HEAD_DIM, k, k, v, window=1, **settings)
    for start, end in pairwise((FILLED, *STEP_ENDS)):
        y = _step(device, "paged_attention", start, end, q.shape[1], q, k, v, window=0, **settings)
        expected.take(np.s_[start - FILLED : end - FILLED]).require(
            y, f"{'prefill' if end - start > 1 else 'decode'} attention with the {dtype} KV cache"
        )


def _check_row_attention(device: _native.Device, dtype: str) -> None:
    """Checks MLA and sparse attention, with few heads and with many, since the kernels differ."""
    length, heads = 51, 17  # More than one tile of 48 positions, and than the widest vector.
    q = exact_inputs("q", length, heads * HEAD_DIM, LARGEST_CODE, GROUP)
    row = exact_inputs("row", length, HEAD_DIM, LARGEST_CODE, GROUP)
    expected = attention(
        q, row[:, None], row[:, None], np.array([length - 1]), SCORE_SCALE, ATTENTION_TOLERANCE
    )
    settings = {
        "layout": (1, HEAD_DIM, 0, HEAD_DIM),
        "scale": SCORE_SCALE,
        "blocks": np.zeros((2, _native.BLOCK * HEAD_DIM), dtype).view(np.uint8),
        "format": _native.Format[dtype],
    }
    for start, width in (0, 3 * HEAD_DIM), (length - 1, q.shape[1]):
        y = _step(device, "row_attention", start, length, width, q[:, :width], row, **settings)
        expected.take(np.s_[:, :width]).require(y[-1:], f"latent attention with the {dtype} KV cache")


def _matmul(x: Floats, weights: Floats) -> Expected:
    a, b = x.astype(np.float64), weights.astype(np.float64)
    norms = (np.sqrt(np.einsum("ij,ij->i", each, each)) for each in (a, b))
    # Unlike `@`, einsum does not wake the threads of numpy's BLAS.
    return Expected(np.einsum("ik,jk->ij", a, b), TOLERANCE * np.outer(*norms))


@cache
def _activations(inputs: int, largest: int = LARGEST_CODE) -> tuple[Floats, Floats]:
    """Rows that 8 bits hold exactly, and the same with fractions that round back to them."""
    whole = exact_inputs("x", DISTINCT_ROWS, inputs, largest, GROUP // 2)
    # Some kernels scale each 8 or 16 by themselves, and more coarsely if their magnitudes sum past 250.
    whole = np.where(np.abs(whole) == largest, whole, np.trunc(whole / 3.5))
    whole[-1] = largest  # Against the extreme weights, this overflows a sum that is too narrow.
    fractions = (random_bytes("fractions", *whole.shape) / np.float32(255) - 0.5) / 2
    fractions[(whole == 0) | (np.abs(whole) == largest)] = 0
    # Neighbouring rows and groups get different scales.
    scales = (1 + (np.arange(DISTINCT_ROWS)[:, None] + np.arange(inputs) // GROUP) % 2).astype(np.float32)
    return whole * scales, (whole + fractions) * scales


def _float_weights(format: str, inputs: int) -> NDArray[np.uint8]:
    values = random_bytes(format, OUTPUTS, 2 * inputs).view(np.int16) / np.float32(30001)
    if format == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return values.astype(format).view(np.uint8)


def _scaled_weights(format: str) -> NDArray[np.uint8]:
    """Random bytes, but for those that are NaN in E4M3, and then each row's float32 scales."""
    from tailrace.checkpoint.scaled import scaled_row_bytes

    stored = random_bytes(format, OUTPUTS, scaled_row_bytes(format, SCALED_INPUTS))
    stored[stored & 0x7F == 0x7F] -= 1
    scales = slice(-8 if format == "block_fp8" else -4, None)
    stored[:, scales][:, 3::4] = 0x3A  # From 2^-11 to 2^-9.
    return stored


def _integer_weights(format: str, inputs: int) -> NDArray[np.uint8]:
    """Random blocks with scales of an ordinary size. The first rows have the extreme codes throughout."""
    kind = BY_DTYPE[format]
    blocks = random_bytes(format, OUTPUTS * inputs // kind.block_values, kind.block_bytes)
    stored = blocks.reshape(OUTPUTS, -1)
    stored[:4] = np.array([0x00, 0x7F, 0x80, 0xFF], np.uint8)[:, None]
    if format == "mxfp4":
        blocks[:, 0] = 124 + blocks[:, 0] % 4
    else:
        for start in SCALE_BYTES.get(format, (0,)):
            blocks[:, start + 1] = blocks[:, start + 1] & 0x87 | 0x20  # Any sign, from 2^-7 to 2^-5.
    return stored


def _load(
    device: _native.Device,
    stored: NDArray[np.uint8],
    stored_format: str,
    format: str,
    inputs: int,
    bias: Floats | None = None,
) -> _native.Matrix:
    """A matrix with a bias is gated."""
    source = _native.Source(_native.InputFile(stored), 0, native_format(stored_format), len(stored), 0)
    matrix = _native.Matrix(device, _native.Format[format], [source], inputs, bias is not None, bias)
    _native.load_matrices(device, [matrix])
    return matrix


def _linear(device: _native.Device, y: Floats, x: Floats, matrix: _native.Matrix) -> _native.Segment:
    return _segment(device, "linear", y, x, matrix=SimpleNamespace(parts=[matrix]))


def _embeddings(device: _native.Device, matrix: _native.Matrix) -> Floats:
    y = np.full((matrix.outputs, matrix.inputs), np.nan, np.float32)
    _segment(device, "embedding", y, matrix).run(len(y), ids=np.arange(len(y), dtype=np.int32))
    return y


def _step(
    device: _native.Device, op: str, start: int, end: int, width: int, *inputs: Floats, **settings: Any
) -> Floats:
    """Attention for some positions of one sequence, whose first two blocks are swapped."""
    y, positions = np.full((end - start, width), np.nan, np.float32), np.arange(start, end, dtype=np.int32)
    blocks = np.array([[1, 0, *range(2, -(-end // _native.BLOCK))]], np.int32)
    _segment(device, op, y, *(each[start:end] for each in inputs), **settings).run(
        len(y), positions=positions, slots=np.zeros_like(positions), block_tables=blocks
    )
    return y


def _segment(device: _native.Device, op: str, y: Floats, *inputs: Any, **settings: Any) -> _native.Segment:
    segment = _native.Segment(device)
    getattr(segment, op)(_native.Rows.tokens, y, *inputs, **settings)
    return segment
