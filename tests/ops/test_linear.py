import os
import time

import numpy as np
import pytest
import torch

from tailrace import host
from tailrace.errors import CheckpointError
from tailrace.ops import Batch
from tailrace.ops.cpu import CpuDevice, CpuStore, EagerOps
from tailrace.ops.reference import ReferenceOps, ReferenceStore

DTYPES = ["bfloat16", "float16", "float32"]
REFERENCE = ReferenceOps(None, None)


def packed(device, parts, bias=None, gated=False, dtype=None):
    store = CpuStore(device, dtype)
    matrix = store.matrix(parts, bias, gated=gated)
    store.load()
    return matrix


def rounded(values, dtype):
    return torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()


def rows_of(device, matrix):
    ids = np.arange(matrix.outputs, dtype=np.int32)
    return EagerOps(device, Batch(ids, None, None, None, None)).embedding(matrix)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 31), (17, 33), (32, 64), (65, 130), (50, 1111)])
def test_matches_the_reference(device, normal, stored, dtype, gated, outputs, inputs):
    parts = [stored(normal(outputs, inputs) / inputs**0.5, dtype) for _ in range(2)]
    bias = normal(2 * outputs) if outputs % 2 else None
    matrix, reference = packed(device, parts, bias, gated), ReferenceStore().matrix(parts, bias, gated=gated)
    for rows in [*range(1, 15), 25, 131]:
        x = normal(rows, inputs)
        expected = REFERENCE.linear(x, reference)
        np.testing.assert_allclose(EagerOps(device).linear(x, matrix), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, normal, stored, dtype):
    part, x = stored(normal(70, 1200), dtype), normal(150, 1200)
    one = CpuDevice(1, isa)
    matrix = packed(one, [part])
    alone = np.concatenate([EagerOps(one).linear(row[None], matrix) for row in x])
    for threads in (1, 2, 5):
        for rows in (2, 5, 6, 7, 13, 150):
            assert np.array_equal(EagerOps(CpuDevice(threads, isa)).linear(x[:rows], matrix), alone[:rows])


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", DTYPES)
def test_conversion_at_load_rounds_as_torch_does(device, normal, stored, source, target):
    values = normal(37, 45) * np.exp2(np.linspace(-27, 12, 45, dtype=np.float32))
    matrix = packed(device, [stored(values, source)], dtype=target)
    assert np.array_equal(rows_of(device, matrix), rounded(rounded(values, source), target))


def test_parts_of_different_precision_are_not_rounded(device, normal, stored):
    parts = [stored(normal(5, 9), dtype) for dtype in DTYPES]
    assert packed(device, parts).formats == DTYPES
    assert packed(device, parts[:2], gated=True).formats == ["bfloat16 + float16"]


def test_gate_survives_extreme_inputs(device, stored):
    matrix = packed(device, [stored(np.float32([[1, 0]])), stored(np.float32([[0, 1]]))], gated=True)
    x = np.float32([[-1e30, 1], [-200, 1], [0, 1], [200, 1], [1e30, 1]])
    assert np.array_equal(EagerOps(device).linear(x, matrix).ravel(), np.float32([0, 0, 0, 200, 1e30]))


def test_weight_beyond_float16_is_refused(device, stored):
    with pytest.raises(CheckpointError, match="too large for float16"):
        packed(device, [stored(np.float32([[1e6]]), "bfloat16")], dtype="float16")


def test_file_that_shrinks_during_the_load_is_named(device, normal, stored):
    part = stored(normal(100, 8))
    part.path.write_bytes(b"short")
    with pytest.raises(CheckpointError, match=str(part.path)):
        packed(device, [part])


def test_operands_are_checked_before_a_pointer_crosses(device, normal, stored):
    part, ops = stored(normal(4, 8)), EagerOps(device)
    matrix = packed(device, [part])
    with pytest.raises(ValueError, match="widths"):
        ops.linear(normal(2, 9), matrix)
    with pytest.raises(ValueError, match="next to each other"):
        ops.linear(normal(2, 16)[:, ::2], matrix)
    with pytest.raises(TypeError):
        ops.linear(np.zeros((2, 8), np.float64), matrix)
    with pytest.raises(ValueError, match="not loaded"):
        ops.linear(normal(2, 8), CpuStore(device).matrix([part]))
    with pytest.raises(ValueError, match="out of range"):
        EagerOps(device, Batch(np.int32([4]), None, None, None, None)).embedding(matrix)


def test_workers_are_bound_to_numa_nodes_in_order(monkeypatch, normal, stored):
    first, *_, last = [*sorted(os.sched_getaffinity(0))] * 2
    monkeypatch.setattr(host, "numa_nodes", lambda: [[first], [last]])
    before = set(os.listdir("/proc/self/task"))
    device, weights = CpuDevice(12), normal(500, 40)
    workers = sorted(map(int, set(os.listdir("/proc/self/task")) - before))
    assert np.array_equal(rows_of(device, packed(device, [stored(weights)])), weights)
    expected = [{first}] * 5 + [{last}] * 6  # the caller is thread 0
    for _ in range(1000):  # each binds itself as it starts
        if (bound := [os.sched_getaffinity(worker) for worker in workers]) == expected:
            break
        time.sleep(0.01)
    assert bound == expected
