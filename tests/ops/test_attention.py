from functools import cache

import numpy as np
import pytest

from tailrace.ops import Batch, CacheShape
from tailrace.ops.caches import CacheLayout
from tailrace.ops.cpu import BLOCK_SIZE, CpuCache, CpuDevice, EagerOps, instruction_sets
from tailrace.ops.reference import ReferenceCache, ReferenceOps
from tests.ops.test_quantized import in_eight_bits

BLOCKS = 72
TABLES = np.random.default_rng(0).permutation(BLOCKS).astype(np.int32).reshape(3, -1)


def plain_cache(shape, dtype, blocks):
    return CpuCache(CacheLayout.plain(shape), dtype, [blocks])


def batch_of(*chunks):
    """Each chunk is (slot, start, end)."""
    positions = np.concatenate([np.arange(start, end) for _, start, end in chunks], dtype=np.int32)
    slots = np.concatenate([np.full(end - start, slot) for slot, start, end in chunks], dtype=np.int32)
    return Batch(positions, positions, slots, None, TABLES)


@cache
def reference_steps(dtype, heads, group, head_dim, window):
    """Each step's batch, arguments and result. The reference is slow, so instruction sets share them."""
    random, shape, steps = np.random.default_rng(0), CacheShape(2, heads, head_dim), []
    kv_cache = ReferenceCache(shape, BLOCKS, BLOCK_SIZE, np.float64 if dtype == "int8" else dtype)
    for chunks in [
        [(0, 0, 255), (1, 0, 1), (2, 0, 31)],
        [(0, 255, 256), (2, 31, 33)],
        [(1, 1, 70), (0, 256, 530)],
        [(0, 530, 531)],
        [(2, 33, 34), (1, 70, 71), (0, 531, 532)],
    ]:
        batch = batch_of(*chunks)
        rows, width = len(batch.ids), heads * head_dim
        q = random.standard_normal((rows, group * width), np.float32) * 2
        k, v = held = random.standard_normal((2, rows, width), np.float32)
        if dtype == "int8":
            held = in_eight_bits(held.reshape(-1, head_dim), 127).reshape(held.shape)
        options = 1, head_dim**-0.5, window
        expected = ReferenceOps(batch, kv_cache).paged_attention(q, *held, *options)
        steps.append((batch, (q, k, v, *options), expected))
    return steps


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize(
    ("heads", "group", "head_dim", "window"),
    [(1, 1, 2, None), (2, 3, 64, None), (3, 2, 18, 1), (1, 7, 80, 45), (2, 4, 128, 300), (1, 101, 8, 256)],
)
def test_matches_the_reference(device, dtype, heads, group, head_dim, window):
    kv_cache = plain_cache(CacheShape(2, heads, head_dim), dtype, BLOCKS)
    for batch, arguments, expected in reference_steps(dtype, heads, group, head_dim, window):
        actual = EagerOps(device, batch, kv_cache).paged_attention(*arguments)
        np.testing.assert_allclose(actual, expected, atol=2e-5)


every_kernel = pytest.mark.parametrize(
    ("isa", "dtype"),
    [
        (isa, dtype)
        for isa in instruction_sets()
        for dtype in ("float16", "float32", "int8", *["int16"] * CpuDevice(1, isa).has_int16)
    ],
)


@every_kernel
@pytest.mark.parametrize("threads", [1, 3])
def test_a_shared_prefix_changes_no_bit(isa, normal, dtype, threads):
    """Sequences share from none to three spans with others, and more rows than one task takes."""
    device, group, width = CpuDevice(threads, isa), 6, 2 * 24
    shared, count = [0, 3, 8, 9, 16, 17, *[24] * 9, 0], 26
    tables = np.arange(len(shared) * count, dtype=np.int32).reshape(-1, count)
    cache = plain_cache(CacheShape(1, 2, 24), dtype, tables.size)

    def attend(slots, positions, inputs):
        batch = Batch(positions, positions, slots, None, tables)
        return EagerOps(device, batch, cache).paged_attention(*inputs, 0, 0.2, None)

    for slot, blocks in enumerate(shared):
        tables[slot, :blocks] = tables[0, :blocks]
        positions = np.arange(blocks * BLOCK_SIZE, 800, dtype=np.int32)
        attend(np.full_like(positions, slot), positions, normal(3, len(positions), width))
    runs = [(slot, 800 + token) for slot in range(len(shared)) for token in range(1 + slot % 3)]
    slots, positions = np.int32(runs).T.copy()
    inputs = normal(len(runs), group * width) * 3, *normal(2, len(runs), width)
    together = attend(slots, positions, inputs)
    for slot in range(len(shared)):
        own = slots == slot
        assert np.array_equal(
            attend(slots[own], positions[own], [each[own] for each in inputs]), together[own]
        )


@every_kernel
@pytest.mark.parametrize("window", [None, 100, 400])
def test_same_bits_for_any_chunks_threads_and_leftovers(isa, normal, dtype, window):
    length, shape = 700, CacheShape(1, 2, 24)
    q, k, v = normal(length, 5 * 48) * 3, normal(length, 48), normal(length, 48)

    def attend(chunk, threads, slot):
        device = CpuDevice(threads, isa)
        cache = plain_cache(shape, dtype, BLOCKS)
        if slot:  # an earlier owner of the blocks went wrong
            junk = np.full((768, 48), np.nan, np.float32)
            EagerOps(device, batch_of((slot, 0, 768)), cache).paged_attention(junk, junk, junk, 0, 1)
        parts = []
        for start in range(0, length, chunk):
            rows = slice(start, min(length, start + chunk))
            ops = EagerOps(device, batch_of((slot, rows.start, rows.stop)), cache)
            parts.append(ops.paged_attention(q[rows], k[rows], v[rows], 0, 0.2, window))
        return np.concatenate(parts)

    whole = attend(length, 1, 0)
    for chunk, threads, slot in [(1, 1, 1), (1, 4, 2), (7, 2, 1), (33, 3, 2), (256, 2, 0), (length, 5, 1)]:
        assert np.array_equal(attend(chunk, threads, slot), whole), (chunk, threads)


@pytest.mark.parametrize("beyond", [65520, -1e9, np.inf])
def test_what_float16_cannot_hold_becomes_nan(device, beyond):
    """A request then fails, where saturating would change its answer silently."""

    def attend(key, value):
        ops = EagerOps(device, batch_of((0, 0, 1)), plain_cache(CacheShape(1, 1, 2), "float16", BLOCKS))
        return ops.paged_attention(*np.float32([[[1, 1]], [[key, 1]], [[value, 1]]]), 0, 1)

    assert attend(65504, -65504).tolist() == [[-65504, 1]]
    assert np.isnan(attend(beyond, 1)[0, 0]) and np.isnan(attend(1, beyond)[0, 0])


@pytest.mark.parametrize(
    ("chunk", "blocks", "message"),
    [
        ((3, 0, 1), BLOCKS, "block tables"),
        ((0, 768, 769), BLOCKS, "block tables"),
        ((0, 0, 700), 5, "the cache"),
    ],
)
def test_places_outside_the_cache_are_refused(device, normal, chunk, blocks, message):
    batch = batch_of(chunk)
    x, cache = normal(len(batch.ids), 2), plain_cache(CacheShape(1, 1, 2), "float16", blocks)
    with pytest.raises(ValueError, match=message):
        EagerOps(device, batch, cache).paged_attention(x, x, x, 0, 1)


@pytest.mark.parametrize(
    ("lengths", "window"),
    [([1], None), ([300], None), ([5, 33, 97, 1, 257], None), ([5, 300, 66], 65), ([290], 1)],
)
def test_full_attention(device, normal, lengths, window):
    shape, rows = CacheShape(1, 2, 20), sum(lengths)
    slots = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    batch = Batch(positions, positions, slots, None, np.arange(50, dtype=np.int32).reshape(5, 10))
    batch = batch._replace(ends=np.int32(lengths).repeat(lengths))
    q, k, v = normal(3, rows, 40)
    actual = EagerOps(device, batch, plain_cache(shape, "float32", 50)).full_attention(q, k, v, 0.3, window)
    expected = ReferenceOps(batch, ReferenceCache(shape, 1, 32)).full_attention(q, k, v, 0.3, window)
    np.testing.assert_allclose(actual, expected, atol=5e-6)


def test_sinks(device, normal):
    shape, positions = CacheShape(1, 2, 20), np.arange(300, dtype=np.int32)
    batch = Batch(positions, positions, 0 * positions, None, TABLES)
    inputs = normal(300, 120), *normal(2, 300, 40), 0, 0.3, 280, normal(6) * 4
    actual = EagerOps(device, batch, plain_cache(shape, "float32", BLOCKS)).paged_attention(*inputs)
    expected = ReferenceOps(batch, ReferenceCache(shape, BLOCKS, BLOCK_SIZE)).paged_attention(*inputs)
    np.testing.assert_allclose(actual, expected, atol=5e-6)
