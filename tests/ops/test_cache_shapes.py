"""Layers whose heads differ within one model, and layers that read another's KV."""

import numpy as np
import pytest

from tailrace.ops import CacheShape
from tailrace.ops.caches import FULL, CacheLayout
from tailrace.ops.cpu import BLOCK_SIZE, CpuCache, CpuDevice, Plan, Trace
from tailrace.ops.reference import ReferenceCache, ReferenceOps
from tests.ops.test_attention import BLOCKS, TABLES, batch_of

SHAPE, WINDOW, LENGTH = CacheShape(2, 2, 16), 9, 70
WIDTHS = [64, 32, 32, 1024, 512, 512]
ENDS = np.int32([0] * 20 + [45] * 25 + [0] * 25)  # An image, which only the narrow layers see whole.


def forward(ops):
    narrow_q, narrow_k, narrow_v, *wide = ops.split(ops.given(sum(WIDTHS)), WIDTHS)
    first = ops.paged_attention(narrow_q, narrow_k, narrow_v, 0, 0.3, WINDOW, sees_ahead=True)
    second = ops.paged_attention(*wide, 1, 0.05, head_dim=512)
    return ops.concatenate(
        ops.shared_attention(first, 0, 0.3, WINDOW, True), ops.shared_attention(second, 1, 0.05)
    )


def plan_of(device, context):
    trace = Trace.of_step(forward)
    layout = CacheLayout.of(trace.nodes, SHAPE, context)
    cache = CpuCache(layout, "float32", [BLOCKS] * len(layout.groups))
    return Plan(device, trace, LENGTH, cache), cache


def run(plan, inputs, start, end, wanted, tables=TABLES):
    plan.given[: end - start] = inputs[start:end]
    batch = batch_of((0, start, end))._replace(
        wanted=np.int32(wanted) - start, block_tables=np.stack([tables] * 2)
    )
    return plan.run_step(batch._replace(ends=ENDS[start:end])).copy()


@pytest.mark.parametrize(("context", "groups"), [(LENGTH, 2), (WINDOW, 1)])
def test_the_same_bits_for_any_wanted_rows_and_after_a_transfer(isa, normal, context, groups):
    """A context within the window puts both shapes in one cache group."""
    inputs, (plan, cache) = normal(LENGTH, sum(WIDTHS)), plan_of(CpuDevice(3, isa), context)
    assert len(cache.layout.groups) == groups
    assert [node.rows.name for node in plan.nodes if node.op == "shared_attention"] == ["wanted"] * 2
    whole = run(plan, inputs, 0, LENGTH, range(LENGTH))
    reference = ReferenceOps(
        batch_of((0, 0, LENGTH))._replace(ends=ENDS), ReferenceCache(SHAPE, BLOCKS, BLOCK_SIZE), inputs
    )
    np.testing.assert_allclose(whole, forward(reference), atol=2e-5)
    assert np.array_equal(run(plan, inputs, 3, 66, [5, 40, 41, 65]), whole[[5, 40, 41, 65]])

    other, target = plan_of(CpuDevice(1, isa), context)
    for group, size in enumerate(CpuCache.block_bytes(cache.layout, "float32").values()):
        data = cache.read_blocks(group, TABLES[0, :2])
        assert len(data) == 2 * size
        target.write_blocks(group, TABLES[1, :2], data)
    assert np.array_equal(run(other, inputs, 64, LENGTH, [69], TABLES[1:]), whole[69:])


def test_a_layer_that_shares_takes_no_room():
    layout = CacheLayout.of(Trace.of_step(forward).nodes, SHAPE, LENGTH)
    assert next(iter(layout.groups)) == FULL
    assert list(map(layout.kv_numbers, layout.groups.values())) == [2 * 512, 2 * 32]
