import numpy as np
import pytest

from tailrace.ops import Batch, CacheShape, NgramHash
from tailrace.ops.cuda import CudaStore, Trace
from tailrace.ops.reference import ReferenceOps
from tests.cuda.harness import DEVICE, HALF, Pair, Stepper, assert_close, load, rounded, run_rows

vector = CudaStore(DEVICE).vector


@pytest.mark.parametrize(("size", "runs"), [(1, 1), (72, 1), (1025, 1), (12, 7), (128, 9)])
def test_norm(normal, dtype, size, runs):
    x, weight = rounded(normal(3, size * runs) * 30, dtype), normal(size)
    actual = run_rows(lambda ops, x: ops.rms_norm(x, vector(weight), 1e-5), x, dtype)
    assert_close(actual, ReferenceOps(None, None).rms_norm(x, weight, 1e-5), dtype)


@pytest.mark.parametrize("width", [50, 1030])
def test_an_add_is_fused_with_its_norm_and_still_gives_its_sum(normal, dtype, width):
    x, weight = rounded(normal(3, 2 * width), dtype), normal(width)

    def function(ops, x, vector=vector):
        total = ops.add(*ops.split(x, [width, width]))
        return ops.add(total, ops.rms_norm(total, vector(weight), 1e-5))

    assert [node.op for node in Trace.of_rows(function, 2 * width).nodes] == ["input", "add_rms_norm", "add"]
    assert_close(run_rows(function, x, dtype), function(ReferenceOps(None, None), x, np.asarray), dtype, 3)


@pytest.mark.parametrize("format", [None, "q8_0", "q4_0", *["fp8"] * DEVICE.has_fp8])
@pytest.mark.parametrize("pairs", [5, 64])
def test_embedding_and_rope_of_the_wanted_rows(normal, stored, format, pairs):
    """Each row is a multiple of -8 to 7 that every format holds exactly, but q8_0 nearly."""
    weights = np.random.default_rng(0).choice(np.float32([-4, -2, -1, 0, 1, 2]), (9, 18 * pairs))
    weights[:, ::32] = -4 * (1 + np.arange(9)[:, None] % 2)
    table, dtype = load([stored(weights, HALF)], quantization=format)
    frequencies = np.float32(1e4 ** -np.linspace(0, 1, pairs))
    positions = np.int32([0, 1, 77, 2999])
    batch = Batch(np.int32([8, 0, 3, 3]), positions, np.zeros(4, np.int32), np.int32([3, 0, 2]), None)

    def function(ops):
        return ops.rope(ops.embedding(table), ops.rotary_angles(vector(frequencies), 1.25))

    stepper = Stepper(function, dtype, CacheShape(1, 1, 16), 16, slots=1, context=3000)
    reference = ReferenceOps(batch, None)
    expected = reference.rope(weights[batch.ids], reference.rotary_angles(frequencies, 1.25))[batch.wanted]
    assert_close(stepper.run(batch, [1] * 4), expected, "bfloat16" if format == "q8_0" else dtype, 3)


# Each takes a and b of 3 * 350 columns, c of 350 and d of 3, and a function that makes vectors.
ROW_OPS = {
    "scale": lambda ops, a, b, c, d, vector: ops.scale(a, -1.3),
    "concatenate": lambda ops, a, b, c, d, vector: ops.concatenate(c, a),
    "sigmoid": lambda ops, a, b, c, d, vector: ops.gated(a, b),
    "silu": lambda ops, a, b, c, d, vector: ops.gated(a, b, is_silu=True),
    "gelu": lambda ops, a, b, c, d, vector: ops.activate(a, "gelu", b),
    "gelu_tanh": lambda ops, a, b, c, d, vector: ops.activate(a, "gelu_tanh", b),
    "relu2": lambda ops, a, b, c, d, vector: ops.activate(a, "relu2"),
    "soft cap": lambda ops, a, b, c, d, vector: ops.tanh(a, 1.5),
    "mix": lambda ops, a, b, c, d, vector: ops.mix_streams(a, b, 3),
    "spread": lambda ops, a, b, c, d, vector: ops.spread(c, d),
    "spread onto": lambda ops, a, b, c, d, vector: ops.spread(
        a, d, 2, ops.concatenate(ops.concatenate(b, a), b)
    ),
    "agreement": lambda ops, a, b, c, d, vector: ops.agreement(a, b, 3),
    "long agreement": lambda ops, a, b, c, d, vector: ops.agreement(a, b, 1),
    "layer norm": lambda ops, a, b, c, d, vector: ops.layer_norm(c, vector(350), vector(350), 0.1),
    "norm of runs": lambda ops, a, b, c, d, vector: ops.rms_norm(a, vector(350), 1e-5, 70),
    "fused norm of runs": lambda ops, a, b, c, d, vector: ops.rms_norm(
        ops.add(a, b), vector(1050), 1e-5, 350
    ),
}


@pytest.mark.parametrize("name", ROW_OPS)
def test_row_ops_match_the_reference(normal, dtype, name):
    widths = [1050, 1050, 350, 3]
    x = rounded(normal(2, sum(widths)) + 0.3, dtype)

    def function(ops, x, vector=vector):
        random = np.random.default_rng(1)
        return ROW_OPS[name](
            ops, *ops.split(x, widths), lambda size: vector(random.standard_normal(size, np.float32))
        )

    assert_close(run_rows(function, x, dtype), function(ReferenceOps(None, None), x, np.asarray), dtype)


@pytest.mark.parametrize(("start", "in_pairs"), [(0, True), (5, False), (7, True)])
def test_given_rows_overlay_tokens_and_shift_their_rope(normal, stored, dtype, start, in_pairs):
    def build(store):
        def function(ops, x):
            rows, flags, shifts = ops.split(ops.given(30), [26, 1, 3])
            angles = ops.rotary_angles(
                store.vector(np.float32([1, 0.3, 0.1])), 1.0, shifts, store.vector(np.float32([2, 0, 1]))
            )
            return ops.rope(ops.overlay(x, rows, flags), angles, 13, start, in_pairs)

        return function

    pair, chunks = Pair(build, stored(normal(3, 26), dtype), dtype), [(0, 0, 3)]
    assert_close(pair.actual(chunks), pair.expected(chunks), dtype)
    given = np.hstack(
        [rounded(normal(3, 26), dtype), np.float32([[0, 0, 0, 0], [1, 5, -1, 2], [0, 3, 9, 4]])]
    )
    pair.stepper.plan.given.copy_(DEVICE.upload(given))
    assert_close(pair.actual(chunks), pair.expected(chunks, given), dtype)


def test_ngrams_stop_at_the_start_and_at_a_boundary(normal, stored):
    """The ids are the positions, so position 3 is the boundary."""
    parts, hash = (
        [stored(normal(20, 5)), stored(normal(30, 5))],
        NgramHash([2**59 + 3, 2**40 + 77, 12345, 2**33 + 1], [17, 13, 19], [0, 17, 30], 3),
    )

    def build(store):
        table = store.table(parts)
        return lambda ops, x: ops.ngram_embedding(table, hash)

    pair = Pair(build, stored(normal(9, 1)), "float32")
    for chunks in [(0, 0, 5)], [(0, 5, 9)]:
        assert np.array_equal(pair.actual(chunks), pair.expected(chunks))
