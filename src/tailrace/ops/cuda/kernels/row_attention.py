"""MLA and sparse attention, and the indexer that picks the top-k positions for sparse attention.

The cache has one row for each token, which in MLA is its latent and its RoPE key. Many query heads share that
row, and each token may select its own positions, so a tile's queries are the heads of a single token. Spans
are as in `attention`, except that with selected positions they divide the token's list of positions.

The indexer works on *items*, each of up to `item_rows` rows of one sequence. A launch takes the items from
`first_item` on, and each has `item_rows` rows of scratch with a stride of `pitch`.
"""

import triton
import triton.language as tl

from tailrace.ops.cuda.kernels.attention import (
    NO_SCORE,
    SUMMARY_EXTRA,
    merge_softmax,
    normalize_and_store,
    span_of,
    start_of,
)
from tailrace.ops.cuda.kernels.common import INF, Block, Pointer, Scalar, row_index
from tailrace.ops.cuda.kernels.selection import (
    CHUNK,
    LEAST_KEY,
    find_top,
    key_of,
    key_reaching,
    list_from,
    token_of,
)


@triton.jit
def store_rows(
    cache: Pointer,
    x: Pointer,
    x_stride: Scalar,
    block_tables: Pointer,
    table_stride: Scalar,
    positions: Pointer,
    slots: Pointer,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    position = tl.load(positions + row)
    is_kept = position % GROUP == GROUP - 1
    place = row_index(
        block_tables + tl.load(slots + row).to(tl.int64) * table_stride, position, is_kept, GROUP
    )
    present = is_kept & (column < WIDTH)
    tl.store(cache + place * WIDTH + column, tl.load(x + row * x_stride + column, present), present)


@triton.jit
def load_columns(rows: Pointer, own: Block, COUNT: tl.constexpr, PADDED: tl.constexpr) -> Block:
    """The first COUNT columns at each of `rows`, and then zeros."""
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + column, own[:, None] & (column < COUNT), 0.0)


@triton.jit(do_not_specialize=["end_row", "max_spans", "most_seen"])
def mla_attention(
    y: Pointer,
    y_stride: Scalar,
    q: Pointer,
    q_stride: Scalar,
    chosen: Pointer,
    chosen_stride: Scalar,
    cache: Pointer,
    block_tables: Pointer,
    table_stride: Scalar,
    positions: Pointer,
    slots: Pointer,
    summaries: Pointer,
    max_spans: Scalar,
    end_row: Scalar,
    most_seen: Scalar,
    scale: Scalar,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE_START: tl.constexpr,
    VALUE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """MLA or sparse attention with online softmax. A program takes QUERIES of the heads that share a key.

    Rows are counted back from `end_row`. A key is read in two parts, of MAIN and REST columns, since 576
    would otherwise be padded to 1,024. If the value is the start of the key, as in MLA, MAIN equals PADDED.
    With `summaries` this is split-KV decoding, and a program takes every nth span. `chosen` may be None.
    `scale` includes log2(e).
    """
    PARTS: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    row = (end_row - 1 - tl.program_id(0) // (HEADS * PARTS)).to(tl.int64)
    head, member = (
        tl.program_id(0) // PARTS % HEADS,
        tl.program_id(0) % PARTS * QUERIES + tl.arange(0, QUERIES),
    )
    end = tl.minimum(tl.load(positions + row) + 1, most_seen)
    end_span = span_of(end - 1) + 1
    if tl.program_id(1) >= end_span:
        return
    table = block_tables + tl.load(slots + row).to(tl.int64) * table_stride
    own, query_head = member < GROUP, head * GROUP + member
    query_rows = q + row * q_stride + query_head * KEY
    queries = load_columns(query_rows, own, KEY, MAIN)
    if REST > 0:
        query_rests = load_columns(query_rows + MAIN, own, KEY - MAIN, REST)
    dimension = tl.arange(0, PADDED)[None, :]
    present = own[:, None] & (dimension < VALUE)

    merged_max, merged_sum = tl.full([QUERIES], NO_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
    merged_acc = tl.zeros([QUERIES, PADDED], tl.float32)
    for span in range(tl.program_id(1), end_span, tl.num_programs(1)):
        row_max, row_sum = tl.full([QUERIES], NO_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
        acc = tl.zeros([QUERIES, PADDED], tl.float32)
        for tile in range(start_of(span) // TILE, tl.cdiv(tl.minimum(start_of(span + 1), end), TILE)):
            position = tile * TILE + tl.arange(0, TILE)
            seen = position < end
            if chosen is not None:
                position = tl.load(chosen + row * chosen_stride + position, seen, -1.0).to(tl.int32)
                seen = position >= 0
            rows = cache + row_index(table, position, seen, 1) * WIDTH
            keys = load_columns(rows + head * KEY, seen, KEY, MAIN)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            if REST > 0:
                key_rests = load_columns(rows + head * KEY + MAIN, seen, KEY - MAIN, REST)
                scores = tl.dot(query_rests, tl.trans(key_rests), scores, input_precision="ieee")
            scores = tl.where(seen[None, :], scores * scale, -INF)

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            rescale, weights = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
            row_max, row_sum = new_max, tl.fma(row_sum, rescale, tl.sum(weights, 1))
            if HEADS == 1 and VALUE_START == 0 and VALUE <= KEY:
                values = keys
            else:
                values = load_columns(rows + VALUE_START + head * VALUE, seen, VALUE, PADDED)
            acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")

        if summaries is None:
            merged_max, merged_sum, merged_acc = merge_softmax(
                merged_max, merged_sum, merged_acc, row_max, row_sum, acc
            )
        else:
            summary = summaries + ((row * HEADS * GROUP + query_head) * max_spans + span) * (
                PADDED + SUMMARY_EXTRA
            )
            tl.store(summary[:, None] + dimension, acc, present)
            tl.store(summary + PADDED, row_max, own)
            tl.store(summary + PADDED + 1, row_sum, own)
    if summaries is None:
        normalize_and_store(
            y + row * y_stride + query_head[:, None] * VALUE + dimension,
            merged_acc,
            merged_sum,
            present,
            False,
        )


@triton.jit(do_not_specialize=["first_item", "item_rows"])
def indexer_scores(
    scores: Pointer,
    pitch: Scalar,
    starts: Pointer,
    counts: Pointer,
    first_item: Scalar,
    item_rows: Scalar,
    positions: Pointer,
    slots: Pointer,
    block_tables: Pointer,
    table_stride: Scalar,
    q: Pointer,
    q_stride: Scalar,
    weights: Pointer,
    weights_stride: Scalar,
    cache: Pointer,
    KEPT: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Computes the indexer's scores. A program takes every nth tile of keys. `weights` may be None."""
    item = tl.program_id(0)
    first_row, tokens = tl.load(starts + first_item + item).to(tl.int64), tl.load(counts + first_item + item)
    groups = (tl.load(positions + first_row) + tokens) // GROUP
    if groups <= KEPT:
        return
    table = block_tables + tl.load(slots + first_row).to(tl.int64) * table_stride
    head = tl.arange(0, PADDED_HEADS)
    for tile in range(tl.program_id(1), tl.cdiv(groups, TILE), tl.num_programs(1)):
        group = tile * TILE + tl.arange(0, TILE)
        places = row_index(table, group * GROUP + GROUP - 1, group < groups, GROUP)
        keys = load_columns(cache + places * WIDTH, group < groups, WIDTH, PADDED)
        for token in range(tokens):
            row = first_row + token
            queries = load_columns(q + row * q_stride + head * WIDTH, head < HEADS, WIDTH, PADDED)
            products = tl.maximum(tl.dot(keys, tl.trans(queries), input_precision="ieee"), 0.0)
            if weights is not None:
                products *= tl.load(weights + row * weights_stride + head, head < HEADS, 0.0).to(tl.float32)[
                    None, :
                ]
            score = tl.sum(products, 1)
            # Replacing NaN ensures that top-k always finds enough groups.
            tl.store(
                scores + (item * item_rows + token) * pitch + group,
                tl.where(score == score, score, INF),
                group < groups,
            )


@triton.jit(do_not_specialize=["first_item", "item_rows"])
def indexer_top_k(
    scores: Pointer,
    pitch: Scalar,
    starts: Pointer,
    counts: Pointer,
    first_item: Scalar,
    item_rows: Scalar,
    positions: Pointer,
    keys: Pointer,
    y: Pointer,
    y_stride: Scalar,
    KEPT: tl.constexpr,
    GROUP: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Selects one row's top KEPT groups. PARTS is a power of two, at least KEPT. `keys` is scratch."""
    item, token = tl.program_id(0), tl.program_id(1)
    if token >= tl.load(counts + first_item + item):
        return
    row = (tl.load(starts + first_item + item) + token).to(tl.int64)
    position = tl.load(positions + row)
    groups = (position + 1) // GROUP
    y += row * y_stride
    is_cut = groups > KEPT
    if is_cut:
        own = (item * item_rows + token) * pitch
        top, top_group, lane_tops = find_top(scores + own, groups)
        # At least KEPT groups reach the smallest of the parts' maxima, so lower scores can be skipped.
        floor = tl.min(tl.max(tl.reshape(lane_tops, [PARTS, CHUNK // PARTS]), 1)) if PARTS <= CHUNK else -INF
        listed, least = list_from(keys + own, scores + own, groups, floor)
        cut = key_reaching(keys + own, listed, least, key_of(top, top_group), KEPT, 0.0, 0.0, 0.0, True)
        found = tl.zeros([], tl.int32)
        for start in range(0, listed, CHUNK):
            index = start + tl.arange(0, CHUNK)
            key = tl.load(keys + own + index, index < listed, LEAST_KEY)
            taken = (key >= cut).to(tl.int32)
            column = (found + tl.cumsum(taken) - 1) * GROUP
            for member in range(GROUP):
                tl.store(y + column + member, (token_of(key) * GROUP + member).to(tl.float32), key >= cut)
            found += tl.sum(taken)

    # What follows is consecutive: the unfinished group, or every position if none was left out.
    COLUMNS: tl.constexpr = KEPT * GROUP + GROUP - 1
    skipped = tl.where(is_cut, groups - KEPT, 0) * GROUP
    for first in range(tl.where(is_cut, KEPT * GROUP, 0), COLUMNS, CHUNK):
        place = first + tl.arange(0, CHUNK)
        tl.store(
            y + place,
            tl.where(place + skipped <= position, place + skipped, -1).to(tl.float32),
            place < COLUMNS,
        )
