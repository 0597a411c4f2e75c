"""Matmuls and attention on 16-bit integers, whose error is a fixed share of the vectors' norms."""

import numpy as np
import pytest

from tailrace.ops import Batch, CacheShape
from tailrace.ops.cpu import BLOCK_SIZE, CpuDevice, CpuStore, EagerOps, instruction_sets
from tailrace.ops.reference import ReferenceCache, ReferenceOps
from tests.ops.test_attention import BLOCKS, TABLES, batch_of, plain_cache, reference_steps
from tests.ops.test_linear import packed, rows_of


@pytest.fixture(params=[name for name in instruction_sets() if CpuDevice(1, name).has_int16])
def isa(request):
    return request.param


def as_int16(device, parts, bias=None, gated=False):
    store = CpuStore(device, int16=True)
    matrix = store.matrix(parts, bias, gated=gated)
    store.load()
    return matrix


def norms(rows):
    return np.linalg.norm(rows.astype(np.float64), axis=1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (9, 31), (33, 256), (65, 290), (50, 2111)])
def test_product_and_embedding(device, normal, stored, dtype, outputs, inputs):
    part = stored(normal(outputs, inputs) + 3 * (outputs == 1), dtype)
    matrix, weights = as_int16(device, [part]), part.read()
    assert matrix.parts[0].is_int16 and matrix.formats == [dtype]
    assert np.abs(rows_of(device, matrix) - weights).max() < 3e-4
    for rows in [*range(1, 18), 25, 131]:
        x = normal(rows, inputs) ** 3
        error = EagerOps(device).linear(x, matrix) - x.astype(np.float64) @ weights.T
        assert (np.abs(error) < 8e-5 * np.outer(norms(x), norms(weights))).all()


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_bfloat16_takes_twelve_bits_and_only_small_weights_are_rounded(device, normal, stored, size):
    part = stored(normal(64, 1024) * np.float32(size), "bfloat16")
    matrix, weights = as_int16(device, [part]), part.read()
    assert matrix.parts[0].bytes <= 0.77 * part.nbytes
    is_large = np.abs(weights) > size / 8
    assert np.array_equal(rows_of(device, matrix)[is_large], weights[is_large])


@pytest.mark.parametrize("column", [0, 1])
def test_the_store_never_counts_less_than_it_loads(device, normal, stored, column):
    weights, store = normal(64, 512), CpuStore(device, int16=True)
    weights[:, 7] *= column
    matrix = store.matrix([stored(weights, "bfloat16")])
    before = store.bytes_by_format.total()
    store.load()
    assert matrix.parts[0].is_int16 == bool(column)
    assert before >= store.bytes_by_format.total() == matrix.parts[0].bytes


def test_float16_keeps_its_eleven_significant_bits(device, normal, stored):
    part = stored(np.abs(normal(32, 256)) / 8 + 1, "float16")
    assert np.array_equal(np.float16(rows_of(device, as_int16(device, [part]))), part.read())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_own_output(device, normal, stored, bad):
    weights = normal(40, 300)
    weights[3, 280] = bad
    matrix = packed(device, [stored(weights, "bfloat16")], dtype="int12")
    for rows in 1, 20:
        y = EagerOps(device).linear(normal(rows, 300), matrix)
        assert not np.isfinite(y[:, 3]).any() and np.isfinite(np.delete(y, 3, axis=1)).all()


@pytest.mark.parametrize("dtype", ["int16", "int12"])
@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_no_sum_overflows_when_the_vectors_are_parallel(device, stored, size, dtype):
    """One to 256 equal values, so that either limit on the codes can be the one that holds."""
    counts = np.array([1, 2, 3, 4, 5, 6, 8, 14, 15, 16, 17, 32, 33, 64, 128, 255, 256])
    x = (np.arange(256) < counts[:, None]).astype(np.float32)
    x = np.concatenate([x, -x, x * np.resize(np.float32([1, -1]), 256)])
    matrix = packed(device, [stored(x, "bfloat16")], dtype=dtype)
    assert matrix.parts[0].is_int16
    np.testing.assert_allclose(
        EagerOps(device).linear(x * np.float32(size), matrix) / size, x @ x.T, rtol=5e-4
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, normal, stored, dtype):
    x, one = normal(150, 1200) ** 3, CpuDevice(1, isa)
    matrix = as_int16(one, [stored(normal(70, 1200), dtype) for _ in "gu"], normal(140), gated=True)
    alone = np.concatenate([EagerOps(one).linear(row[None], matrix) for row in x])
    for threads in (1, 2, 5):
        for rows in (2, 3, 4, 5, 6, 7, 13, 17, 150):
            assert np.array_equal(EagerOps(CpuDevice(threads, isa)).linear(x[:rows], matrix), alone[:rows])


def test_zeros_stay_zero_and_nan_stays_in_its_row(device, normal, stored):
    x = np.zeros((9, 300), np.float32)
    x[1, 280], x[2, 3] = np.nan, np.inf
    y = EagerOps(device).linear(x, as_int16(device, [stored(normal(9, 300), "bfloat16")]))
    assert not np.isfinite(y[1:3]).any() and not np.delete(y, [1, 2], axis=0).any()


@pytest.mark.parametrize(("weight", "activation"), [(2.0**-14, 2.0**14), (2.0**14, 2.0**-14), (0, 1e5)])
def test_a_matrix_whose_columns_differ_too_much_keeps_its_floats(device, normal, stored, weight, activation):
    weights, x = normal(40, 600), normal(5, 600)
    weights[1:, 555] *= weight
    x[:, 555] *= activation
    part = stored(weights, "bfloat16")
    matrix = as_int16(device, [part])
    assert not matrix.parts[0].is_int16
    np.testing.assert_allclose(EagerOps(device).linear(x, matrix), x @ part.read().T, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "group", "head_dim", "window"),
    [(1, 1, 2, None), (2, 3, 64, None), (3, 2, 18, 1), (1, 7, 80, 45), (2, 4, 128, 300), (1, 101, 8, 256)],
)
def test_attention_is_closer_to_float32_than_float16_is(device, heads, group, head_dim, window):
    kv_cache, errors = plain_cache(CacheShape(2, heads, head_dim), "int16", BLOCKS), []
    steps = (reference_steps(dtype, heads, group, head_dim, window) for dtype in ("float32", "float16"))
    for (batch, arguments, exact), (*_, in_halves) in zip(*steps, strict=True):
        actual = EagerOps(device, batch, kv_cache).paged_attention(*arguments)
        errors.append([(each - exact).ravel() for each in (actual, in_halves)])
    ours, halves = np.concatenate(errors, axis=1)
    assert np.linalg.norm(ours) < np.linalg.norm(halves) and np.abs(ours).max() < np.abs(halves).max()


@pytest.mark.parametrize("scale", [0.3, 0, -0.3])
def test_attention_with_sinks_a_window_and_any_scale(device, normal, scale):
    shape, positions = CacheShape(1, 2, 20), np.arange(300, dtype=np.int32)
    batch = Batch(positions, positions, 0 * positions, None, TABLES)
    inputs = normal(300, 120), *normal(2, 300, 40), 0, scale, 280, normal(6) * 4
    actual = EagerOps(device, batch, plain_cache(shape, "int16", BLOCKS)).paged_attention(*inputs)
    expected = ReferenceOps(batch, ReferenceCache(shape, BLOCKS, BLOCK_SIZE)).paged_attention(*inputs)
    np.testing.assert_allclose(actual, expected, atol=5e-4)


def test_equal_weights_on_equal_values_do_not_overflow(device):
    ones, cache = np.ones((600, 2), np.float32), plain_cache(CacheShape(1, 1, 2), "int16", BLOCKS)
    y = EagerOps(device, batch_of((0, 0, 600)), cache).paged_attention(ones, ones, ones * -1e9, 0, 1)
    np.testing.assert_allclose(y, -1e9, rtol=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("which", range(3))
def test_what_is_not_finite_reaches_the_output(device, which, bad):
    inputs = np.ones((3, 1, 2), np.float32)
    inputs[which, 0, 1] = bad
    ops = EagerOps(device, batch_of((0, 0, 1)), plain_cache(CacheShape(1, 1, 2), "int16", BLOCKS))
    assert np.isnan(ops.paged_attention(*inputs, 0, 1)).all()
