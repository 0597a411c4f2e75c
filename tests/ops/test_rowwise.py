import numpy as np
import pytest

from tailrace.errors import ConfigError
from tailrace.ops import Batch
from tailrace.ops.cpu import CpuDevice, EagerOps
from tailrace.ops.reference import ReferenceOps

REFERENCE = ReferenceOps(None, None)
WIDTHS = [1, 3, 4, 7, 8, 9, 15, 16, 17, 40, 577]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("heads", [1, 3])
def test_rms_norm(device, normal, width, heads):
    x, weight = normal(70, width * heads + 1)[:, 1:] * 30, normal(width)
    actual = EagerOps(device).rms_norm(x, weight, 1e-2)
    np.testing.assert_allclose(actual, REFERENCE.rms_norm(x, weight, 1e-2), rtol=2e-6)


@pytest.mark.parametrize("width", WIDTHS)
def test_add_on_views(device, normal, width):
    ops = EagerOps(device)
    _, a, b = ops.split(normal(70, 2 * width + 1), [1, width, width])
    assert np.array_equal(ops.add(a, b), a + b)


@pytest.mark.parametrize("pairs", WIDTHS)
def test_rope(device, normal, pairs):
    positions = np.int32([0, 1, 31, 1000, 131071])
    batch = Batch(positions, positions, None, None, None)
    frequencies, x = np.float32(1e4 ** -np.linspace(0, 1, pairs)), normal(5, 6 * pairs)
    ours, reference = (
        ops.rope(x, ops.rotary_angles(frequencies, 1.2))
        for ops in (EagerOps(device, batch), ReferenceOps(batch, None))
    )
    np.testing.assert_allclose(ours, reference, atol=2e-6)


def test_environment_forces_the_instruction_set(monkeypatch, isa):
    monkeypatch.setenv("TAILRACE_ISA", isa)
    assert CpuDevice(1).instruction_set == isa
    monkeypatch.setenv("TAILRACE_ISA", "sse1")
    with pytest.raises(ConfigError, match=r"sse1.*portable"):
        CpuDevice(1)


@pytest.mark.parametrize("width", WIDTHS)
def test_layer_norm(device, normal, width):
    x, weight, bias = normal(70, width + 1)[:, 1:] * 3 + 5, normal(width), normal(width)
    actual = EagerOps(device).layer_norm(x, weight, bias, 0.1)
    np.testing.assert_allclose(actual, REFERENCE.layer_norm(x, weight, bias, 0.1), atol=1e-5)


@pytest.mark.parametrize("op", ["gelu", "tanh"])
def test_activations(device, op):
    x = np.float32([[*np.linspace(-12, 12, 2001), 1e30, -1e30, np.nan]])
    actual, expected = (getattr(ops, op)(x) for ops in (EagerOps(device), REFERENCE))
    np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=2e-7)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu2"])
def test_an_activation_alone_and_as_a_gate(device, normal, activation):
    x = np.float32([[*np.linspace(-12, 12, 2001), 1e15, -1e15, np.nan]])
    for times in None, normal(*x.shape):
        actual, expected = (ops.activate(x, activation, times) for ops in (EagerOps(device), REFERENCE))
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_soft_cap(device):
    x = np.float32([[*np.linspace(-200, 200, 2001), np.inf, -np.inf, np.nan]])
    np.testing.assert_allclose(EagerOps(device).tanh(x, 30), REFERENCE.tanh(x, 30), atol=30 * 2e-7)


def test_scale_partial_rope_and_tables(device, normal):
    positions, types = np.int32([0, 6, 2]), np.int32([1, 0, 1])
    batch, x, table = Batch(positions, positions, None, None, None, types), normal(3, 22), normal(7, 22)
    ours, reference = (
        [
            ops.rope(ops.scale(x, 1.5), ops.rotary_angles(np.float32([1, 0.1, 0.01]), 1), 11),
            ops.tanh(ops.position_embedding(table)),
            ops.scale_by_position(x, 0.1, 3),
            ops.gelu(ops.type_embedding(table)),
        ]
        for ops in (EagerOps(device, batch), ReferenceOps(batch, None))
    )
    np.testing.assert_allclose(ours, reference, atol=1e-6)
