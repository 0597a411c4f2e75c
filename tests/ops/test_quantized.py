"""The integer formats, against the gguf package's own reading and writing of them."""

import gguf
import numpy as np
import pytest

from tailrace.checkpoint import TensorRef
from tailrace.errors import CheckpointError, ConfigError
from tailrace.ops.cpu import CpuDevice, EagerOps
from tailrace.ops.interface import INTEGER_FORMATS
from tests.ops.test_linear import packed, rows_of

# Where a block keeps its float16 numbers; all other bytes may be anything.
HALVES = {"q4_1": [0, 2], "q5_1": [0, 2], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208]}


@pytest.fixture
def blocks(tmp_path):
    """A matrix of random blocks, or of blocks filled with one byte, and its values."""
    random = np.random.default_rng(0)

    def make(name, outputs, inputs, fill=None, **fields):
        kind = gguf.GGMLQuantizationType[name.upper()]
        size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        data = random.integers(256, size=(outputs * inputs // size, block_bytes), dtype=np.uint8)
        if fill is not None:
            data[:] = fill
        for at in HALVES.get(name, [0]):
            data[:, at : at + 2] = np.float16(random.standard_normal((len(data), 1)) / 50).view(np.uint8)
        path = tmp_path / f"{name}-{random.integers(2**60)}"
        path.write_bytes(b"pad" + data.tobytes())
        values = gguf.dequantize(data, kind).reshape(outputs, inputs)
        return TensorRef(name, path, 3, data.size, name, values.shape, **fields), values

    return make


def as_multiplied(x, name, isa):
    """Activations as the kernels round them: each 32 to 8 bits, or to 16 where bytes would overflow."""
    largest = 32639 if name in ("q8_0", "iq4_nl") and isa in ("avx2", "avx512") else 127
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    top = np.abs(groups).max(axis=-1, keepdims=True)
    codes = np.rint(groups.astype(np.float64) * (np.float32(largest) / top))
    return (codes * (top / np.float32(largest))).reshape(len(x), -1)[:, : x.shape[1]]


def assert_product(device, matrix, x, values, name):
    seen = as_multiplied(x, name, device.instruction_set)
    error = np.abs(EagerOps(device).linear(x, matrix) - seen @ values.T)
    assert (error <= 1e-6 * np.abs(seen) @ np.abs(values).T + 1e-6).all()


@pytest.mark.parametrize("name", INTEGER_FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 256), (37, 512), (150, 1280)])
def test_product_and_embedding(device, normal, blocks, name, outputs, inputs):
    part, values = blocks(name, outputs, inputs)
    matrix = packed(device, [part])
    assert matrix.parts[0].bytes <= 1.03 * part.nbytes * (outputs + 31) / outputs + 64
    np.testing.assert_allclose(rows_of(device, matrix), values, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(
        rows_of(device, packed(device, [part], dtype="float32")), values, rtol=1e-6, atol=1e-6
    )
    for rows in [*range(1, 10), 13, 25, 131]:
        assert_product(device, matrix, normal(rows, inputs), values, name)


@pytest.mark.parametrize("name", INTEGER_FORMATS)
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_no_sum_overflows_at_the_extremes(device, blocks, name, fill):
    part, values = blocks(name, 3, 256, fill)
    signs = np.float32([np.ones(256), -np.ones(256), np.resize([1, -1], 256), np.resize([1, 1, -1, -1], 256)])
    for x in (signs, np.tile(signs, (8, 1))):
        assert_product(device, packed(device, [part]), x, values, name)


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, normal, blocks, name):
    x, one = normal(70, 1024), CpuDevice(1, isa)
    matrix = packed(one, [blocks(name, 70, 1024)[0], blocks(name, 70, 1024)[0]], normal(140), gated=True)
    alone = np.concatenate([EagerOps(one).linear(row[None], matrix) for row in x])
    for threads, rows in [(2, 1), (2, 3), (5, 4), (1, 9), (2, 12), (3, 70)]:
        assert np.array_equal(EagerOps(CpuDevice(threads, isa)).linear(x[:rows], matrix), alone[:rows])


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
@pytest.mark.parametrize("inputs", [5, 64, 200])
def test_quantizing_at_load_gives_the_values_of_gguf(device, normal, stored, name, inputs):
    weights = normal(50, inputs)
    weights[0] = 0
    part, kind = stored(weights, "bfloat16"), gguf.GGMLQuantizationType[name.upper()]
    padded = np.pad(part.read(), [(0, 0), (0, -inputs % 32)])
    values = gguf.dequantize(gguf.quantize(padded, kind), kind)[:, :inputs]
    matrix = packed(device, [part], dtype=name)
    assert np.array_equal(rows_of(device, matrix), values)
    assert_product(device, matrix, normal(14, inputs), values, name)


def test_parts_of_different_formats_keep_them(device, normal, blocks):
    (first, first_values), (second, second_values) = blocks("q4_k", 21, 256), blocks("q6_k", 10, 256)
    x, bias = normal(5, 256), normal(52)
    matrix = packed(device, [first, first, second], bias)
    expected = (
        as_multiplied(x, "q4_k", None) @ np.concatenate([first_values, first_values, second_values]).T + bias
    )
    assert matrix.formats == ["q4_k", "q6_k"]
    np.testing.assert_allclose(EagerOps(device).linear(x, matrix), expected, rtol=1e-4, atol=1e-2)


def test_interleaved_heads_are_put_back_in_order(device, blocks):
    part, values = blocks("q8_0", 18, 32, interleaved_head_dim=6)
    order = [head + row for head in (0, 6, 12) for row in (0, 2, 4, 1, 3, 5)]
    assert np.array_equal(rows_of(device, packed(device, [part])), values[order])


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_zeros_stay_zero_and_nan_stays_in_its_row(device, blocks, name):
    x = np.zeros((3, 64), np.float32)
    x[1, 40], x[2, 3] = np.nan, np.inf
    y = EagerOps(device).linear(x, packed(device, [blocks(name, 9, 64)[0]]))
    assert not y[0].any()
    assert not np.isfinite(y[1:]).any()


def test_refusals(device, blocks, stored):
    with pytest.raises(ConfigError, match="already q4_k"):
        packed(device, [blocks("q4_k", 1, 256)[0]], dtype="q8_0")
    with pytest.raises(CheckpointError, match="not finite"):
        packed(device, [stored(np.float32([[1, np.nan]]))], dtype="q4_0")
