"""RoPE, the write to the KV cache, and paged attention with GQA, online softmax and split-KV decoding.

Softmax runs over spans at fixed positions, a tile at a time, and the spans are merged in order: by the
program that computes them (prefill), or by `merge_spans` after several have (decode). Eight spans hold
256 positions each. After them there are four to each doubling, so 128k positions make only 32.
A hidden position has weight 0, and an empty span changes no bit of a merge.
"""

import math

import triton
import triton.language as tl

from tailrace.ops.cuda.kernels.common import FP8_MAX, INF, KV_BLOCK, Block, Pointer, Scalar, kv_place, to_fp8

SPAN = tl.constexpr(256)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that sees nothing gets no NaN
LOG2_E = tl.constexpr(math.log2(math.e))
SUMMARY_EXTRA = tl.constexpr(16)  # after a span's sums: its top score, its total, and padding


def span_count(positions: int) -> int:
    runs = (positions - 1) // SPAN.value
    doublings = max(runs.bit_length() - 3, 0)
    return int((runs >> doublings) + 4 * doublings + 1)


@triton.jit
def span_of(position: Scalar) -> Scalar:
    runs = position // SPAN
    doublings = tl.maximum((runs.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 129, 0)
    return (runs >> doublings) + 4 * doublings


@triton.jit
def start_of(span: Scalar) -> Scalar:
    doublings = tl.maximum(span // 4 - 1, 0)
    return ((span - 4 * doublings) << doublings) * SPAN


@triton.jit
def merge(
    top: Block, total: Block, sums: Block, next_top: Block, next_total: Block, next_sums: Block
) -> tuple[Block, Block, Block]:
    highest = tl.maximum(top, next_top)
    keep, take = tl.exp2(top - highest), tl.exp2(next_top - highest)
    return (
        highest,
        tl.fma(total, keep, next_total * take),
        tl.fma(sums, keep[:, None], next_sums * take[:, None]),
    )


@triton.jit
def write_mean(places: Pointer, sums: Block, total: Block, present: Block, IS_FP8: tl.constexpr) -> None:
    if IS_FP8:
        total *= FP8_MAX
    tl.store(places, (sums * (1 / total)[:, None]).to(places.dtype.element_ty), present)


@triton.jit
def _with_sinks(total: Block, top: Block, sinks: Pointer, head: Block, own: Block) -> Block:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head, own, 0.0) * LOG2_E - top)
    return total


@triton.jit(do_not_specialize=["window", "max_spans"])
def attend(
    y: Pointer,
    y_stride: Scalar,
    q: Pointer,
    q_stride: Scalar,
    keys: Pointer,
    values: Pointer,
    key_scales: Pointer,
    value_scales: Pointer,
    block_tables: Pointer,
    table_stride: Scalar,
    positions: Pointer,
    slots: Pointer,
    tile_starts: Pointer,
    tile_counts: Pointer,
    sinks: Pointer,
    summaries: Pointer,
    max_spans: Scalar,
    scale: Scalar,
    window: Scalar,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes one KV head, and some consecutive tokens with the GROUP query heads of each.

    With `summaries`, [row, query head, span], it takes one row and every nth of its spans instead.
    `scale` is for base 2. `sinks` may be None.
    """
    head, item = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    if summaries is None:
        first_row, tokens = tl.load(tile_starts + item), tl.load(tile_counts + item)
    else:
        first_row, tokens = item, 1
    first = tl.load(positions + first_row)
    begin, end = tl.maximum(first + 1 - window, 0), first + tokens
    first_span, end_span = span_of(begin) + tl.program_id(1), span_of(end - 1) + 1
    if first_span >= end_span:
        return
    table = block_tables + tl.load(slots + first_row).to(tl.int64) * table_stride

    token, query_head = tl.arange(0, QUERIES) // GROUP, head * GROUP + tl.arange(0, QUERIES) % GROUP
    row, own = (first_row + token).to(tl.int64), (first + token)[:, None]
    dimension = tl.arange(0, PADDED)[None, :]
    present = (token[:, None] < tokens) & (dimension < HEAD_DIM)
    column = query_head[:, None] * HEAD_DIM + dimension
    queries = tl.load(q + row[:, None] * q_stride + column, present, 0.0)

    all_top, all_total = tl.full([QUERIES], NO_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
    all_sums = tl.zeros([QUERIES, PADDED], tl.float32)
    for span in range(first_span, end_span, tl.num_programs(1)):
        top, total = tl.full([QUERIES], NO_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
        sums = tl.zeros([QUERIES, PADDED], tl.float32)
        first_tile = tl.maximum(start_of(span), begin) // TILE
        for tile in range(first_tile, tl.cdiv(tl.minimum(start_of(span + 1), end), TILE)):
            position = tile * TILE + tl.arange(0, TILE)
            # Outside these lies what another owner of the block left, which may not be finite.
            written = (position >= begin) & (position < end)
            place = kv_place(tl.load(table + position // KV_BLOCK, written, 0), head, position, HEADS)
            places, loaded = place[:, None] * HEAD_DIM + dimension, written[:, None] & (dimension < HEAD_DIM)
            tile_keys = tl.load(keys + places, loaded, 0.0).to(queries.dtype)
            scores = tl.dot(queries, tl.trans(tile_keys), input_precision="ieee")
            if key_scales is None:
                scores *= scale
            else:
                scores *= (tl.load(key_scales + place, written, 0.0) * (scale / FP8_MAX))[None, :]
            scores = tl.where((position[None, :] <= own) & (position[None, :] > own - window), scores, -INF)

            highest = tl.maximum(top, tl.max(scores, 1))
            keep, weights = tl.exp2(top - highest), tl.exp2(scores - highest[:, None])
            top, total = highest, tl.fma(total, keep, tl.sum(weights, 1))
            if value_scales is not None:
                weights *= tl.load(value_scales + place, written, 0.0)[None, :]
            tile_values = tl.load(values + places, loaded, 0.0).to(queries.dtype)
            sums = tl.dot(
                weights.to(queries.dtype), tile_values, sums * keep[:, None], input_precision="ieee"
            )

        if summaries is None:
            all_top, all_total, all_sums = merge(all_top, all_total, all_sums, top, total, sums)
        else:
            summary = summaries + ((row * HEADS * GROUP + query_head) * max_spans + span) * (
                PADDED + SUMMARY_EXTRA
            )
            tl.store(summary[:, None] + dimension, sums, present)
            tl.store(summary + PADDED, top, token == 0)
            tl.store(summary + PADDED + 1, total, token == 0)
    if summaries is None:
        all_total = _with_sinks(all_total, all_top, sinks, query_head, token < tokens)
        total_or_one = tl.where(token < tokens, all_total, 1.0)
        write_mean(
            y + row[:, None] * y_stride + column, all_sums, total_or_one, present, value_scales is not None
        )


@triton.jit(do_not_specialize=["window", "max_spans", "most_seen"])
def merge_spans(
    y: Pointer,
    y_stride: Scalar,
    positions: Pointer,
    sinks: Pointer,
    summaries: Pointer,
    max_spans: Scalar,
    window: Scalar,
    most_seen: Scalar,
    QUERY_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PIECE: tl.constexpr,
    IS_FP8: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    dimension = tl.arange(0, PADDED)[None, :]
    own = head < QUERY_HEADS
    present = own[:, None] & (dimension < HEAD_DIM)
    position = tl.minimum(tl.load(positions + row), most_seen - 1)
    top, total = tl.full([PIECE], NO_SCORE, tl.float32), tl.zeros([PIECE], tl.float32)
    sums = tl.zeros([PIECE, PADDED], tl.float32)
    first_span = span_of(tl.maximum(position + 1 - window, 0))
    for span in tl.range(first_span, span_of(position) + 1, loop_unroll_factor=4):
        summary = summaries + ((row * QUERY_HEADS + head) * max_spans + span) * (PADDED + SUMMARY_EXTRA)
        next_top, next_total = tl.load(summary + PADDED, own, 0.0), tl.load(summary + PADDED + 1, own, 1.0)
        next_sums = tl.load(summary[:, None] + dimension, present, 0.0)
        top, total, sums = merge(top, total, sums, next_top, next_total, next_sums)
    total = _with_sinks(total, top, sinks, head, own)
    write_mean(y + row * y_stride + head[:, None] * HEAD_DIM + dimension, sums, total, present, IS_FP8)


@triton.jit
def rotary_angles(
    y: Pointer,
    y_stride: Scalar,
    shifts: Pointer,
    shifts_stride: Scalar,
    axes: Pointer,
    positions: Pointer,
    frequencies: Pointer,
    scale: Scalar,
    PAIRS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """`shifts` and `axes` may be None."""
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    position = tl.load(positions + row).to(tl.float32)
    if shifts is not None:
        position += tl.load(
            shifts + row * shifts_stride + tl.load(axes + pair, pair < PAIRS, 0.0).to(tl.int32)
        )
    angles = position * tl.load(frequencies + pair, pair < PAIRS, 0.0)
    tl.store(y + row * y_stride + pair, tl.cos(angles) * scale, pair < PAIRS)
    tl.store(y + row * y_stride + PAIRS + pair, tl.sin(angles) * scale, pair < PAIRS)


@triton.jit
def _rotated(
    x: Pointer, angles: Pointer, head: Block, present: Block, HEAD_DIM: tl.constexpr, TURN: tl.constexpr
) -> Block:
    """Heads of the row at `x` as float32 [head, dimension]. `angles` is the row's, or None.

    TURN is the first dimension that is rotated, the number of pairs, and whether a pair are neighbours.
    """
    dimension = tl.arange(0, present.shape[1])[None, :]
    heads = x + head[:, None] * HEAD_DIM
    values = tl.load(heads + dimension, present, 0.0).to(tl.float32)
    if angles is not None:
        HALF: tl.constexpr = TURN[1]
        within = dimension - TURN[0]
        turns = (within >= 0) & (within < 2 * HALF)
        if TURN[2]:
            pair, is_first, apart = within // 2, within % 2 == 0, 1
        else:
            pair, is_first, apart = within % HALF, within < HALF, HALF
        partner = tl.where(is_first, dimension + apart, dimension - apart)
        partners = tl.load(heads + partner, present & turns, 0.0).to(tl.float32)
        turned = tl.where(is_first, -partners, partners) * tl.load(angles + HALF + pair, turns, 0.0)
        values = values * tl.load(angles + pair, turns, 1.0) + turned
    return values


@triton.jit
def _store(
    cache: Pointer, scales: Pointer, place: Block, values: Block, own: Block, HEAD_DIM: tl.constexpr
) -> None:
    dimension = tl.arange(0, values.shape[1])[None, :]
    if scales is not None:
        values, largest = to_fp8(values)
        tl.store(scales + place, largest, own)
    places = cache + place[:, None] * HEAD_DIM + dimension
    tl.store(places, values.to(cache.dtype.element_ty), own[:, None] & (dimension < HEAD_DIM))


@triton.jit
def rotate_and_store(
    y: Pointer,
    y_stride: Scalar,
    q: Pointer,
    q_stride: Scalar,
    k: Pointer,
    k_stride: Scalar,
    v: Pointer,
    v_stride: Scalar,
    angles: Pointer,
    angles_stride: Scalar,
    keys: Pointer,
    values: Pointer,
    key_scales: Pointer,
    value_scales: Pointer,
    block_tables: Pointer,
    table_stride: Scalar,
    positions: Pointer,
    slots: Pointer,
    QUERY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PIECE: tl.constexpr,
    PADDED: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    """Rotates PIECE heads of q into y, and of k into the cache beside v. `angles` or `k` may be None."""
    row, first_head = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE
    head, dimension = first_head + tl.arange(0, PIECE), tl.arange(0, PADDED)[None, :]
    if angles is not None:
        angles += row * angles_stride
    present = (head[:, None] < QUERY_HEADS) & (dimension < HEAD_DIM)
    queries = _rotated(q + row * q_stride, angles, head, present, HEAD_DIM, TURN)
    tl.store(
        y + row * y_stride + head[:, None] * HEAD_DIM + dimension, queries.to(y.dtype.element_ty), present
    )
    if k is not None:  # noqa: SIM102 - one is decided when compiling, the other when running
        if first_head < HEADS:
            own = head < HEADS
            stored = own[:, None] & (dimension < HEAD_DIM)
            position = tl.load(positions + row)
            table = block_tables + tl.load(slots + row).to(tl.int64) * table_stride
            place = kv_place(tl.load(table + position // KV_BLOCK), head, position, HEADS)
            _store(
                keys,
                key_scales,
                place,
                _rotated(k + row * k_stride, angles, head, stored, HEAD_DIM, TURN),
                own,
                HEAD_DIM,
            )
            _store(
                values,
                value_scales,
                place,
                _rotated(v + row * v_stride, None, head, stored, HEAD_DIM, TURN),
                own,
                HEAD_DIM,
            )
