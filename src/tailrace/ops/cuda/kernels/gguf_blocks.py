"""Dequantizes GGUF's K, IQ, ternary and 5-bit types, whose bits stay as the file has them.

Each block is cut in two, so that the wide loads are aligned: its *codes*, and its *header*, which is the
bytes before and after them. A tile is decoded as [channel, run, lane], where a *run* is consecutive inputs
that share a scale and a way of finding their bits. In each type's function `codes` and `header` point at the
run's block, and `run` counts from that block's start.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tailrace.ops.cuda.kernels.common import Block, Pointer, Scalar


class BlockLayout(NamedTuple):
    inputs: int
    size: int
    """The block's bytes, of which those from `start` to `stop` are its codes."""
    start: int
    stop: int
    run: int


LAYOUTS = {
    "q5_0": BlockLayout(32, 22, 6, 22, 16),
    "q5_1": BlockLayout(32, 24, 8, 24, 16),
    "q2_k": BlockLayout(256, 84, 16, 80, 16),
    "q3_k": BlockLayout(256, 110, 0, 96, 16),
    "q4_k": BlockLayout(256, 144, 16, 144, 32),
    "q5_k": BlockLayout(256, 176, 16, 176, 32),
    "q6_k": BlockLayout(256, 210, 0, 192, 16),
    "iq4_nl": BlockLayout(32, 18, 2, 18, 16),
    "iq4_xs": BlockLayout(256, 136, 8, 136, 16),
    "iq3_s": BlockLayout(256, 110, 2, 106, 4),
    "iq3_xxs": BlockLayout(256, 98, 2, 98, 4),
    "iq2_s": BlockLayout(256, 82, 2, 66, 8),
    "iq2_xs": BlockLayout(256, 74, 2, 66, 8),
    "iq2_xxs": BlockLayout(256, 66, 2, 66, 8),
    "iq1_s": BlockLayout(256, 50, 2, 50, 8),
    "iq1_m": BlockLayout(256, 56, 0, 48, 8),
    "tq1_0": BlockLayout(256, 54, 0, 52, 16),
    "tq2_0": BlockLayout(256, 66, 0, 64, 16),
    "q1_0": BlockLayout(128, 18, 2, 18, 8),
    "q2_0": BlockLayout(64, 18, 2, 18, 4),
}


@triton.constexpr_function
def is_gguf(format: str) -> bool:
    return format in LAYOUTS


@triton.constexpr_function
def _of_layout(format: str, field: str) -> int:
    number: int = getattr(LAYOUTS[format], field)
    return number


@triton.jit
def _load(place: Pointer, KIND: tl.constexpr = tl.uint8) -> Block:
    return tl.load(place.to(tl.pointer_type(KIND))).to(tl.float32 if KIND.is_floating() else tl.int32)


@triton.jit
def _field(place: Pointer, index: Block, BITS: tl.constexpr) -> Block:
    """Of fields that fill each byte from its lowest bit."""
    return _load(place + index // (8 // BITS)) >> (index % (8 // BITS) * BITS) & (2**BITS - 1)


@triton.jit
def _two_bits(codes: Pointer, run: Block, lane: Block) -> Block:
    """Each 32 bytes hold 128 inputs, of which the first 32 are in the lowest bits."""
    return _load(codes + run // 8 * 32 + run % 2 * 16 + lane) >> (run // 2 % 4 * 2) & 3


@triton.jit
def _nibbles(codes: Pointer, run: Block, lane: Block) -> Block:
    """A pair of runs shares its bytes."""
    return _load(codes + run // 2 * lane.shape[2] + lane) >> (run % 2 * 4) & 15


@triton.jit
def _q5(codes: Pointer, header: Pointer, run: Block, lane: Block, HAS_OFFSET: tl.constexpr) -> Block:
    highs = _load(header + (4 if HAS_OFFSET else 2) + 2 * run, tl.uint16)
    steps, scale = _nibbles(codes, run, lane) | (highs >> lane & 1) << 4, _load(header, tl.float16)
    return scale * steps + _load(header + 2, tl.float16) if HAS_OFFSET else scale * (steps - 16)


@triton.jit
def _q2_k(codes: Pointer, header: Pointer, run: Block, lane: Block) -> Block:
    both = _load(header + run)
    scale = _load(header + 16, tl.float16) * (both & 15)
    return scale * _two_bits(codes, run, lane) - _load(header + 18, tl.float16) * (both >> 4)


@triton.jit
def _q3_k(codes: Pointer, header: Pointer, run: Block, lane: Block) -> Block:
    low, high = (
        _load(header + run % 8) >> (run // 8 * 4) & 15,
        _load(header + 8 + run % 4) >> (run // 4 * 2) & 3,
    )
    scale = _load(header + 12, tl.float16) * ((low | high << 4) - 32)
    third = _load(codes + run % 2 * 16 + lane) >> (run // 2) & 1
    return scale * ((_two_bits(codes + 32, run, lane) | third << 2) - 4)


@triton.jit
def _q4_q5_k(codes: Pointer, header: Pointer, run: Block, lane: Block, HAS_FIFTH: tl.constexpr) -> Block:
    # The first four runs have their 6-bit scales and minima in a byte each. The others use what is left.
    scales, minima, rest = (
        _load(header + 4 + run % 4),
        _load(header + 8 + run % 4),
        _load(header + 12 + run % 4),
    )
    scale = _load(header, tl.float16) * tl.where(run < 4, scales & 63, rest & 15 | scales >> 6 << 4)
    minimum = _load(header + 2, tl.float16) * tl.where(run < 4, minima & 63, rest >> 4 | minima >> 6 << 4)
    steps = _nibbles(codes + (32 if HAS_FIFTH else 0), run, lane)
    if HAS_FIFTH:
        steps |= (_load(codes + lane) >> run & 1) << 4
    return scale * steps - minimum


@triton.jit
def _q6_k(codes: Pointer, header: Pointer, run: Block, lane: Block) -> Block:
    low = _load(codes + run // 8 * 64 + run % 4 * 16 + lane) >> (run // 4 % 2 * 4) & 15
    scale = _load(header + 16, tl.float16) * _load(header + run, tl.int8)
    return scale * ((low | _two_bits(codes + 128, run, lane) << 4) - 32)


@triton.jit
def _iq4(
    codes: Pointer, header: Pointer, book: Pointer, run: Block, lane: Block, HAS_SCALES: tl.constexpr
) -> Block:
    scale = _load(header, tl.float16)
    if HAS_SCALES:
        scale *= (_field(header + 4, run // 2, 4) | _field(header + 2, run // 2, 2) << 4) - 32
    # The 16 values fit in four registers, which is quicker than a load for each weight.
    code = _nibbles(codes, run, lane)
    lower = tl.where(code & 4 == 0, _load(book, tl.int32), _load(book + 4, tl.int32))
    upper = tl.where(code & 4 == 0, _load(book + 8, tl.int32), _load(book + 12, tl.int32))
    return scale * (tl.where(code < 8, lower, upper) << ((~code & 3) * 8) >> 24)


@triton.jit
def _entry(book: Pointer, index: Block, lane: Block) -> Block:
    """A codebook has a value for each lane in each entry."""
    return _load(book + index * lane.shape[2] + lane, tl.int8)


@triton.jit
def _signed(values: Block, signs: Block, lane: Block) -> Block:
    return tl.where(signs >> lane & 1 == 0, values, -values)


@triton.jit
def _with_parity(signs: Block) -> Block:
    """Seven signs are stored, and the eighth makes the number of negative ones even."""
    signs &= 127
    return signs | (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7


@triton.jit
def _iq2(
    codes: Pointer, header: Pointer, book: Pointer, run: Block, lane: Block, FORMAT: tl.constexpr
) -> Block:
    if FORMAT == "iq2_xxs":
        index, word = _load(codes + run // 4 * 8 + run % 4), _load(codes + run // 4 * 8 + 4, tl.int32)
        signs, step = _with_parity(word >> (run % 4 * 7)), word >> 28 & 15
    elif FORMAT == "iq2_xs":
        word = _load(codes + 2 * run, tl.uint16)
        index, signs, step = word & 511, _with_parity(word >> 9), _field(header + 2, run // 2, 4)
    else:
        index = _load(codes + run) | _field(header + 2, run, 2) << 8
        signs, step = _load(codes + 32 + run), _field(header + 10, run // 2, 4)
    scale = _load(header, tl.float16) * (2 * step + 1) * 0.125
    return scale * _signed(_entry(book, index, lane), signs, lane)


@triton.jit
def _iq3(
    codes: Pointer, header: Pointer, book: Pointer, run: Block, lane: Block, FORMAT: tl.constexpr
) -> Block:
    index, scale = _load(codes + run), _load(header, tl.float16)
    if FORMAT == "iq3_xxs":
        word = _load(codes + 64 + run // 8 * 4, tl.int32)
        signs = _with_parity(word >> (run // 2 % 4 * 7)) >> (run % 2 * 4)
        scale = scale * (2 * (word >> 28 & 15) + 1) * 0.25
    else:
        index |= _field(codes + 64, run, 1) << 8
        signs = _field(codes + 72, run, 4)
        scale *= 2 * _field(header + 2, run // 8, 4) + 1
    return scale * _signed(_entry(book, index, lane), signs, lane)


@triton.jit
def _iq1(
    codes: Pointer, header: Pointer, book: Pointer, run: Block, lane: Block, FORMAT: tl.constexpr
) -> Block:
    if FORMAT == "iq1_s":
        word = _load(codes + 32 + run // 4 * 2, tl.uint16)
        high, is_lowered, step = word >> (run % 4 * 3), word >> 15, word >> 12
        scale = _load(header, tl.float16)
    else:
        high = _field(codes + 32, run, 4)
        is_lowered, step = high >> 3, _load(header + run // 8 * 2, tl.uint16) >> (run // 2 % 4 * 3)
        # The block's float16 scale is spread over the top four bits of four words.
        bits = _load(header + 1) >> 4 | _load(header + 3) & 0xF0
        bits |= (_load(header + 5) >> 4 | _load(header + 7) & 0xF0) << 8
        scale = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    values = _entry(book, _load(codes + run) | (high & 7) << 8, lane)
    return scale * (2 * (step & 7) + 1) * (values + tl.where(is_lowered == 0, 0.125, -0.125))


@triton.jit
def _tq1_0(codes: Pointer, run: Block, lane: Block) -> Block:
    """A byte is a fraction of 256 with five digits in base 3. Each of the last four bytes has only four."""
    byte = tl.where(run < 10, run % 2 * 16 + lane, tl.where(run < 15, 32 + lane, 48 + lane % 4))
    digit = tl.where(run < 10, run // 2, tl.where(run < 15, run - 10, lane // 4))
    power = tl.where(digit == 4, 81, 0x1B090301 >> (digit % 4 * 8) & 255)
    return ((_load(codes + byte) * power & 255) * 3 >> 8) - 1


@triton.jit
def load_blocks(
    codes: Pointer,
    headers: Pointer,
    book: Pointer,
    code_width: Scalar,
    header_width: Scalar,
    channels: Block,
    step: Scalar,
    FORMAT: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> Block:
    """The `step`th run of DEPTH inputs, in float32. Past a row's end, its last block is read again."""
    RUN: tl.constexpr = _of_layout(FORMAT, "run")
    RUNS: tl.constexpr = _of_layout(FORMAT, "inputs") // RUN
    CODE_BYTES: tl.constexpr = _of_layout(FORMAT, "stop") - _of_layout(FORMAT, "start")
    HEADER_BYTES: tl.constexpr = _of_layout(FORMAT, "size") - CODE_BYTES
    runs = step * (DEPTH // RUN) + tl.arange(0, DEPTH // RUN)[None, :, None]
    block, run, lane = runs // RUNS, runs % RUNS, tl.arange(0, RUN)[None, None, :]
    if not WHOLE:
        block = tl.minimum(block, code_width // CODE_BYTES - 1)
    row = channels[:, None, None].to(tl.int64)
    own, header = (
        codes + row * code_width + block * CODE_BYTES,
        headers + row * header_width + block * HEADER_BYTES,
    )
    if FORMAT == "q5_0" or FORMAT == "q5_1":
        weights = _q5(own, header, run, lane, FORMAT == "q5_1")
    elif FORMAT == "q2_k":
        weights = _q2_k(own, header, run, lane)
    elif FORMAT == "q3_k":
        weights = _q3_k(own, header, run, lane)
    elif FORMAT == "q4_k" or FORMAT == "q5_k":
        weights = _q4_q5_k(own, header, run, lane, FORMAT == "q5_k")
    elif FORMAT == "q6_k":
        weights = _q6_k(own, header, run, lane)
    elif FORMAT == "iq4_nl" or FORMAT == "iq4_xs":
        weights = _iq4(own, header, book, run, lane, FORMAT == "iq4_xs")
    elif FORMAT == "iq3_s" or FORMAT == "iq3_xxs":
        weights = _iq3(own, header, book, run, lane, FORMAT)
    elif FORMAT == "iq1_s" or FORMAT == "iq1_m":
        weights = _iq1(own, header, book, run, lane, FORMAT)
    elif book is not None:
        weights = _iq2(own, header, book, run, lane, FORMAT)
    elif FORMAT == "tq1_0":
        weights = _load(header, tl.float16) * _tq1_0(own, run, lane)
    elif FORMAT == "tq2_0":
        weights = _load(header, tl.float16) * (_two_bits(own, run, lane) - 1)
    elif FORMAT == "q2_0":
        weights = _load(header, tl.float16) * ((_load(own + run) >> (2 * lane) & 3) - 1)
    else:
        weights = _load(header, tl.float16) * (2 * (_load(own + run) >> lane & 1) - 1)
    return tl.reshape(weights, [channels.shape[0], DEPTH])
