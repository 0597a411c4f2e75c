"""The ops that keep rows or a state of each sequence, and the one that reads its earlier ids."""

import numpy as np
import pytest

from tailrace.ops import CacheShape, DeltaRule, NgramHash, RowLayout, StateSpace
from tailrace.ops.caches import FULL, CacheLayout, GroupLayout, RowShape
from tailrace.ops.cpu import BLOCK_SIZE, CpuCache, CpuDevice, CpuStore, EagerOps
from tailrace.ops.graph import Tracer
from tailrace.ops.reference import ReferenceCache, ReferenceOps, ReferenceStore
from tests.ops.test_attention import BLOCKS, TABLES, batch_of

NO_LAYERS = CacheShape(0, 1, 1)
LENGTH = 150
RAGGED = [
    [(0, 0, 70), (1, 0, 1)],
    [(1, 1, 64), (0, 70, 71)],
    [(0, 71, 96), (1, 64, 149)],
    [(1, 149, 150), (0, 96, 150)],
]
WHOLE = [[(0, 0, LENGTH), (1, 0, LENGTH)]]
SINGLY = [[(slot, at, at + 1) for slot in (1, 0)] for at in range(LENGTH)]


def run(function, inputs, steps, device=None, dtype="float32"):
    """`inputs` and the result are [slot, position, column]. With no device, on the reference."""
    tracer = Tracer()
    function(tracer, *(tracer.input(each.shape[2]) for each in inputs))
    layout, outputs = CacheLayout.of(tracer.nodes, NO_LAYERS, LENGTH), {}
    cache = (
        CpuCache(layout, dtype, [BLOCKS] * len(layout.groups))
        if device
        else ReferenceCache(NO_LAYERS, 1, BLOCK_SIZE, dtype)
    )
    for blocks in cache._owned.values() if device else ():
        blocks.fill(255)  # What an earlier owner left.
    for chunks in steps:
        batch = batch_of(*chunks)
        if device:
            batch = batch._replace(block_tables=np.stack([TABLES, TABLES[::-1]]))
        ops = EagerOps(device, batch, cache) if device else ReferenceOps(batch, cache)
        rows = function(ops, *(each[batch.slots, batch.positions] for each in inputs))
        outputs.update(zip(zip(batch.slots, batch.positions, strict=True), rows, strict=True))
    return np.array([row for _, row in sorted(outputs.items())])


def check(isa, function, inputs, dtype="float32"):
    ours = run(function, inputs, RAGGED, CpuDevice(3, isa), dtype)
    np.testing.assert_allclose(ours, run(function, inputs, WHOLE, dtype=dtype), atol=2e-5)
    for steps, threads in (WHOLE, 1), (SINGLY, 3):
        assert np.array_equal(ours, run(function, inputs, steps, CpuDevice(threads, isa), dtype))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("layout", "heads", "width"), [(RowLayout(1, 50, 0, 37), 70, 50), (RowLayout(2, 9, 18, 14), 6, 46)]
)
def test_attention_over_rows(isa, normal, dtype, layout, heads, width):
    inputs = normal(2, LENGTH, heads * layout.key_width), normal(2, LENGTH, width)
    check(isa, lambda ops, q, row: ops.row_attention(q, row, layout, "rows", 0.3), inputs, dtype)


@pytest.mark.parametrize(
    ("heads", "budget", "group", "is_weighted"), [(35, 20, 1, True), (2, 12, 4, False), (1, 5, 5, False)]
)
def test_chosen_positions_with_ties_going_to_the_first(isa, normal, heads, budget, group, is_weighted):
    """Small whole numbers, whose scores are exact and often equal."""
    inputs = [np.round(normal(2, LENGTH, width)) for width in (heads * 10, 10, heads)]

    def attend(ops, q, key, weights):
        chosen = ops.choose_positions(q, key, weights if is_weighted else None, "keys", budget, group)
        return ops.concatenate(
            chosen, ops.row_attention(q, key, RowLayout(1, 10, 0, 10), "rows", 0.3, chosen)
        )

    check(isa, attend, inputs, "float16")


def test_positions_are_chosen_among_more_than_one_chunk_scores(device, normal):
    length, tables = 3300, np.arange(104, dtype=np.int32)[None]
    batch, (q, key) = (
        batch_of((0, 0, length))._replace(block_tables=tables),
        np.round(normal(2, length, 8) * 9),
    )
    cache = CpuCache(
        CacheLayout(NO_LAYERS, {FULL: GroupLayout(rows={"keys": RowShape(8)})}), "float16", [104]
    )
    chosen = EagerOps(device, batch, cache).choose_positions(q, key, None, "keys", 7)
    for row in 1536, 2900, length - 1:
        best = np.argsort(-np.maximum(key[: row + 1] @ q[row], 0), kind="stable")[:7]
        assert chosen[row].tolist() == sorted(best)


@pytest.mark.parametrize(("taps", "dilation", "width"), [(1, 1, 3), (4, 1, 1030), (4, 13, 21)])
def test_convolution(isa, normal, taps, dilation, width):
    weights, bias = normal(taps, width), normal(width) if dilation == 1 else None
    check(
        isa,
        lambda ops, x: ops.convolve(x, weights, "taps", dilation, taps > 1, bias),
        [normal(2, LENGTH, width)],
    )


@pytest.mark.parametrize(("key_heads", "heads", "value_dim"), [(1, 1, 64), (2, 6, 37)])
def test_delta_rule(isa, normal, key_heads, heads, value_dim):
    rule = DeltaRule(np.exp(normal(heads) - 2), normal(heads), key_heads)
    q, k = normal(2, 2, LENGTH, key_heads * 11) / 4
    inputs = q, k, normal(2, LENGTH, heads * value_dim), *normal(2, 2, LENGTH, heads) * 3
    check(isa, lambda ops, *rows: ops.delta_rule(*rows, rule, "state"), inputs)


@pytest.mark.parametrize(
    ("groups", "heads", "head_dim", "limits"), [(1, 2, 64, (0, np.inf)), (2, 6, 37, (0.1, 0.9))]
)
def test_selective_scan(isa, normal, groups, heads, head_dim, limits):
    space = StateSpace(np.exp(normal(heads) - 1), normal(heads), normal(heads), groups, limits)
    inputs = (
        normal(2, LENGTH, heads * head_dim),
        *normal(2, 2, LENGTH, groups * 11) / 4,
        normal(2, LENGTH, heads),
    )
    check(isa, lambda ops, *rows: ops.selective_scan(*rows, space, "state"), inputs)


def test_ngrams(device, normal, stored):
    parts = [stored(normal(rows, 5), "bfloat16") for rows in (40, 1, 60)]
    hash = NgramHash([2**59 + 1, 77, 2**41 + 9, 5], [11, 13, 17, 19, 23, 7], [0, 11, 24, 41, 60, 94], 2)
    history = np.random.default_rng(0).integers(6, size=(3, 99), dtype=np.int32)
    batch = batch_of((2, 0, 90), (0, 1, 3))._replace(history=history)
    ours = EagerOps(device, batch).ngram_embedding(CpuStore(device).table(parts), hash)
    assert np.array_equal(
        ours, ReferenceOps(batch, None).ngram_embedding(ReferenceStore().table(parts), hash)
    )
    with pytest.raises(ValueError, match="outside the table"):
        EagerOps(device, batch).ngram_embedding(CpuStore(device).table(parts[:2]), hash)
