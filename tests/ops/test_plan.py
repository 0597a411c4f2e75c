from collections import Counter

import numpy as np
import pytest

from tailrace.backends import load_backend
from tailrace.backends.interface import NewSequence, Sampling, Step, Work
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.layers.weights import Weights
from tailrace.models import resolve_target
from tailrace.ops import Batch
from tailrace.ops.cpu import BLOCK_SIZE, CpuStore, EagerOps, Plan, Trace
from tailrace.ops.reference import ReferenceCache, ReferenceOps, ReferenceStore
from tests.ops.test_attention import plain_cache
from tests.support.toy import save_toy

ROWS = np.arange(50, dtype=np.int32)
BATCH = Batch(ROWS * 3, ROWS % 40, ROWS // 40, np.int32([49, 3, 39]), np.int32([[2, 0], [1, 3]]))


def load(folder, store):
    checkpoint = Checkpoint.open(str(folder))
    target = resolve_target(checkpoint.config, LlmArgs(model=str(folder)))
    model = target(checkpoint.config, Weights(checkpoint.tensors(), store))
    return model, lambda ops: model.forward(ops, model.embed(ops))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_model_runs_traced_eagerly_and_in_numpy(device, tmp_path, dtype):
    store = CpuStore(device)
    model, forward = load(save_toy(tmp_path, "qwen3", dtype=dtype, attention_bias=True), store)
    store.load()
    traced_cache, eager_cache = (plain_cache(model.cache_shape, "float32", 4) for _ in range(2))
    plan = Plan(device, Trace.of_step(forward), 64, traced_cache)

    traced = plan.run_step(BATCH)
    assert np.array_equal(traced, forward(EagerOps(device, BATCH, eager_cache))[BATCH.wanted])
    if dtype == "float32":
        reference = load(tmp_path, ReferenceStore())[1](
            ReferenceOps(BATCH, ReferenceCache(model.cache_shape, 4, BLOCK_SIZE))
        )
        np.testing.assert_allclose(traced, reference[BATCH.wanted], atol=1e-4)

    # Adds and whole-row norms are fused away, and the last layer's MLP runs on the wanted rows alone.
    assert Counter((node.op, node.rows.name) for node in plan.nodes) == {
        ("embedding", "tokens"): 1,
        ("rotary_angles", "tokens"): 1,
        ("linear", "tokens"): 5,
        ("rms_norm", "tokens"): 4,
        ("rope", "tokens"): 4,
        ("paged_attention", "tokens"): 2,
        ("gather", "wanted"): 2,
        ("linear", "wanted"): 3,
        ("rms_norm", "wanted"): 1,
    }
    with pytest.raises(ValueError, match="more rows"):
        Plan(device, Trace.of_step(forward), 49, traced_cache).run_step(BATCH)


def test_values_with_a_second_reader_are_not_fused_away(device, normal, stored):
    store = CpuStore(device)
    matrix, weight, x = store.matrix([stored(normal(10, 10))]), normal(10), normal(9, 10)
    store.load()

    def function(ops, x):
        normed = ops.rms_norm(x, weight, 1e-5)
        y = ops.linear(normed, matrix)
        both = ops.add(ops.linear(x, matrix), ops.linear(ops.add(y, normed), matrix))
        return ops.split(ops.add(ops.add(both, y), ops.add(y, y)), [3, 7])[1]

    assert np.array_equal(
        Plan(device, Trace.of_rows(function, 10), 9).run_rows(x), function(EagerOps(device), x)
    )


def test_work_counts_weights_once_a_step_and_keys_within_the_window(tmp_path):
    save_toy(tmp_path, "mistral", sliding_window=4, num_hidden_layers=1)
    backend = load_backend(Checkpoint.open(str(tmp_path)), LlmArgs(model="toy", quantization="q8_0"))
    step = Step([NewSequence(0, [1] * 10, 10, Sampling())], [(0, 0, 0, [0])], [0], [0], [10], [0])
    profile = {entry.name: entry for entry in backend.profile(step)}
    assert profile["paged_attention"].work.float_ops == (1 + 2 + 3 + 7 * 4) * 4 * 72
    assert profile["linear 72 to 120, q8_0"].work.int8_ops == 10 * 2 * 72 * 120
    assert profile["linear 72 to 2 x 100, q8_0"].work.int8_ops == 2 * 72 * 200
    assert all(entry.seconds > 0 for entry in profile.values())
    assert sum((entry.work for entry in profile.values()), Work()) == backend.work()
