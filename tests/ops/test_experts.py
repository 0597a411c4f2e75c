import numpy as np
import pytest

from tailrace.ops import Experts, Gate, Grouping
from tailrace.ops.cpu import CpuStore, EagerOps
from tailrace.ops.reference import ReferenceOps, ReferenceStore

REFERENCE = ReferenceOps(None, None)


@pytest.mark.parametrize("renormalizes", [False, True])
@pytest.mark.parametrize(("experts", "chosen"), [(1, 1), (7, 7), (130, 8)])
def test_choices_with_ties_going_to_the_lowest(device, normal, experts, chosen, renormalizes):
    logits, scales = np.round(normal(40, experts) * 3), normal(experts) if chosen == 8 else None
    ours, expected = (
        ops.choose_experts(logits, chosen, renormalizes, scales=scales)
        for ops in (EagerOps(device), REFERENCE)
    )
    np.testing.assert_allclose(ours, expected, rtol=2e-6)


@pytest.mark.parametrize("gate", [None, Gate(1.6, cubic=0.07), Gate(1.7, limit=0.8, shift=1)])
@pytest.mark.parametrize("rows", [1, 5, 300])
def test_experts(device, normal, stored, rows, gate):
    tensors = [
        (stored(normal(42, 37) / 4), normal(42), stored(normal(37, 21) / 4), normal(37)) for _ in range(5)
    ]
    stores = CpuStore(device), ReferenceStore()
    ours, reference = (
        Experts(
            [store.matrix([first], bias, gated=True) for first, bias, _, _ in tensors],
            [store.matrix([second], bias) for _, _, second, bias in tensors],
            gate,
        )
        for store in stores
    )
    stores[0].load()
    ops, x = EagerOps(device), normal(rows, 37)
    choices = ops.choose_experts(normal(rows, 5), 2, True)
    y = ops.experts(x, choices, ours)
    np.testing.assert_allclose(y, REFERENCE.experts(x, choices, reference), atol=2e-5)
    assert np.array_equal(ops.experts(x[-1:], choices[-1:], ours), y[-1:])

    spoiled = ops.experts(
        x,
        ops.choose_experts(np.where(np.arange(rows)[:, None], normal(rows, 5), np.float32("nan")), 2, True),
        ours,
    )
    assert np.isnan(spoiled[0]).all() and np.isfinite(spoiled[1:]).all()


def test_experts_that_are_not_gated(device, normal, stored):
    tensors = [[stored(normal(*shape) / 4) for _ in range(5)] for shape in ((21, 37), (37, 21))]
    stores = CpuStore(device), ReferenceStore()
    ours, reference = (
        Experts(*([store.matrix([each]) for each in stack] for stack in tensors), activation="relu2")
        for store in stores
    )
    stores[0].load()
    ops, x = EagerOps(device), normal(50, 37)
    choices = ops.choose_experts(normal(50, 5), 2, True)
    y = ops.experts(x, choices, ours)
    np.testing.assert_allclose(y, REFERENCE.experts(x, choices, reference), atol=2e-5)
    assert np.array_equal(ops.experts(x[-1:], choices[-1:], ours), y[-1:])


@pytest.mark.parametrize("renormalizes", [False, True])
@pytest.mark.parametrize(("groups", "best", "chosen"), [(1, 1, 8), (8, 4, 8), (20, 1, 2)])
def test_choices_among_the_best_groups(device, normal, groups, best, chosen, renormalizes):
    logits, grouping = normal(50, 40), Grouping(normal(40) / 4, groups, best, 2.5)
    ours, expected = (
        ops.choose_experts(logits, chosen, renormalizes, grouping) for ops in (EagerOps(device), REFERENCE)
    )
    np.testing.assert_allclose(ours, expected, rtol=2e-6)
    tied = EagerOps(device).choose_experts(
        logits * 0, chosen, True, grouping._replace(bias=grouping.bias * 0)
    )
    assert (tied[:, :chosen] == np.arange(chosen)).all()


@pytest.mark.parametrize(("rows", "rest"), [(1, 0), (70, 5)])
def test_a_matrix_for_each_head(device, normal, stored, rows, rest):
    tensors, x, store = (
        [stored(normal(19, 37)) for _ in range(3)],
        normal(rows, 3 * (37 + rest)),
        CpuStore(device),
    )
    ours, reference = ([each.matrix([tensor]) for tensor in tensors] for each in (store, ReferenceStore()))
    store.load()
    np.testing.assert_allclose(
        EagerOps(device).head_linear(x, ours), REFERENCE.head_linear(x, reference), atol=2e-5
    )
