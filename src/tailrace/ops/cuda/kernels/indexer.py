"""Chooses the positions of sparse attention: scores every group of positions, then keeps a row's best.

An *item* is a run of up to `item_rows` rows of one sequence. A launch takes some items from `first_item`,
and each has `item_rows` rows of the scratch, `pitch` apart.
"""

import triton
import triton.language as tl

from tailrace.ops.cuda.kernels.common import INF, Pointer, Scalar, row_place
from tailrace.ops.cuda.kernels.row_attention import load_columns
from tailrace.ops.cuda.kernels.selection import (
    CHUNK,
    LEAST_KEY,
    find_top,
    key_of,
    key_reaching,
    list_from,
    token_of,
)


@triton.jit(do_not_specialize=["first_item", "item_rows"])
def score_groups(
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
    """A program takes every nth tile of keys, and holds it for its item's rows. `weights` may be None."""
    item = tl.program_id(0)
    first_row, tokens = tl.load(starts + first_item + item).to(tl.int64), tl.load(counts + first_item + item)
    groups = (tl.load(positions + first_row) + tokens) // GROUP
    if groups <= KEPT:
        return
    table = block_tables + tl.load(slots + first_row).to(tl.int64) * table_stride
    head = tl.arange(0, PADDED_HEADS)
    for tile in range(tl.program_id(1), tl.cdiv(groups, TILE), tl.num_programs(1)):
        group = tile * TILE + tl.arange(0, TILE)
        places = row_place(table, group * GROUP + GROUP - 1, group < groups, GROUP)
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
            # Without NaN, there are always as many to choose from as there are groups.
            tl.store(
                scores + (item * item_rows + token) * pitch + group,
                tl.where(score == score, score, INF),
                group < groups,
            )


@triton.jit(do_not_specialize=["first_item", "item_rows"])
def keep_best(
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
    """A program takes one row. PARTS is a power of two from KEPT up. `keys` is scratch, like `scores`."""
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
        # KEPT groups or more reach the least of the parts' maxima, so few others need be listed.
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
