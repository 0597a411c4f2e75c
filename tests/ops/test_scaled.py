"""FP8 and NVFP4 on the CPU, against torch's reading of their numbers."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

from tailrace.checkpoint.pieces import cut_columns
from tailrace.checkpoint.scaled import Scaled, ScaledRef, scaled_row_bytes
from tailrace.checkpoint.tensor import SCALED_FORMATS
from tailrace.errors import CheckpointError
from tailrace.ops.cpu import CpuDevice, EagerOps
from tests.ops.test_linear import packed, rows_of
from tests.ops.test_quantized import exact_inputs, largest_code

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True, kw_only=True)
class InMemory(ScaledRef):
    whole: Scaled = field(compare=False)

    def window(self, rows, columns):
        def cut(array, inputs):
            return array[rows.start : rows.stop, columns.start // inputs : -(-columns.stop // inputs)]

        codes, scales, block_scales = self.whole
        scales = cut(scales, 128) if self.dtype == "block_fp8" else scales[rows.start : rows.stop]
        if block_scales is None:
            return Scaled(cut(codes, 1), scales)
        return Scaled(cut(codes, 2), scales, cut(block_scales, 16))


def random_matrix(name, outputs, inputs, seed=0):
    """With every finite code, subnormal ones too, and its values."""
    random = np.random.default_rng(seed)

    def e4m3(columns):
        codes = random.choice(np.delete(np.arange(256, dtype=np.uint8), [127, 255]), (outputs, columns))
        return codes, torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy()

    scales = np.float32(
        random.uniform(1e-4, 1e-3, (outputs, -(-inputs // 128) if name == "block_fp8" else 1))
    )
    if name == "nvfp4":
        nibbles, (steps, sizes) = (
            random.integers(16, size=(outputs, inputs), dtype=np.uint8),
            e4m3(inputs // 16),
        )
        whole = Scaled(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales, steps)
        values = E2M1[nibbles] * sizes.repeat(16, axis=1)
    else:
        codes, values = e4m3(inputs)
        whole = Scaled(codes, scales)
    values = values * (scales.repeat(128, axis=1)[:, :inputs] if name == "block_fp8" else scales)
    size = outputs * scaled_row_bytes(name, inputs)
    return InMemory(name, Path(), 0, size, name, values.shape, whole=whole), values


@pytest.mark.parametrize("name", SCALED_FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 16), (37, 208), (150, 1280)])
def test_weights_are_exact_and_products_right(device, normal, name, outputs, inputs):
    (first, first_values), (second, second_values) = (random_matrix(name, outputs, inputs, i) for i in (0, 1))
    matrix, values = packed(device, [first, second]), np.concatenate([first_values, second_values])
    assert matrix.formats == [name]
    assert np.array_equal(first.read(), first_values)
    assert np.array_equal(rows_of(device, matrix), values)
    for rows in [*range(1, 10), 13, 131]:
        x = (
            exact_inputs(normal, rows, inputs, largest_code(device, "mxfp4"))
            if name == "nvfp4"
            else normal(rows, inputs)
        )
        error = np.abs(EagerOps(device).linear(x, matrix) - x.astype(np.float64) @ values.T)
        assert (error <= 1e-6 * (np.abs(x) @ np.abs(values).T)).all()


@pytest.mark.parametrize("name", SCALED_FORMATS)
def test_it_stays_packed_when_it_is_cut(device, name):
    part, values = random_matrix(name, 80, 1024)
    piece = cut_columns(part.rows(9, 73), range(256, 768))
    matrix = packed(device, [piece])
    assert matrix.parts[0].bytes == 64 * {"fp8": 512 + 4, "block_fp8": 512 + 16, "nvfp4": 256 + 32 + 4}[name]
    assert np.array_equal(rows_of(device, matrix), values[9:73, 256:768])


def test_a_cut_through_a_block_becomes_float16(device):
    part, values = random_matrix("block_fp8", 8, 256)
    matrix = packed(device, [cut_columns(part, range(64, 256))])
    assert np.array_equal(rows_of(device, matrix), np.float16(values[:, 64:]))


@pytest.mark.parametrize(
    ("gate", "up"), [*((name, name) for name in SCALED_FORMATS), ("nvfp4", "block_fp8"), ("block_fp8", "fp8")]
)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, normal, gate, up):
    x, one = normal(70, 1104), CpuDevice(1, isa)
    parts = [random_matrix(gate, 70, 1104)[0], random_matrix(up, 70, 1104, 1)[0]]
    matrix = packed(one, parts, bias := normal(140), gated=True)
    alone = np.concatenate([EagerOps(one).linear(row[None], matrix) for row in x])
    for threads, rows in [(2, 1), (2, 3), (5, 4), (1, 9), (2, 12), (3, 70)]:
        assert np.array_equal(EagerOps(CpuDevice(threads, isa)).linear(x[:rows], matrix), alone[:rows])
    gates, ups = np.hsplit(EagerOps(one).linear(x, packed(one, parts, bias)).astype(np.float64), 2)
    np.testing.assert_allclose(alone, gates / (1 + np.exp(-gates)) * ups, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", SCALED_FORMATS)
def test_nan_is_refused(device, name):
    part, _ = random_matrix(name, 3, 32)
    (part.whole.block_scales if name == "nvfp4" else part.whole.codes)[2, 1] = 0xFF
    with pytest.raises(CheckpointError, match="not finite"):
        packed(device, [part])
