import numpy as np
import pytest

from tailrace.ops import Batch, CacheShape
from tailrace.ops.cuda import CudaStore, Trace
from tailrace.ops.reference import ReferenceOps
from tests.cuda.harness import DEVICE, HALF, Stepper, assert_close, load, rounded, run_rows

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
