"""The integer formats, against the gguf package's own reading and writing of them."""

import gguf
import numpy as np
import pytest

from tailrace.checkpoint import TensorRef
from tailrace.checkpoint.pieces import cut_columns, cut_rows
from tailrace.checkpoint.tensor import BY_DTYPE, as_floats
from tailrace.errors import CheckpointError, ConfigError
from tailrace.ops.cpu import CpuDevice, CpuStore, EagerOps
from tailrace.ops.interface import INTEGER_FORMATS, Batch, Experts, NgramHash
from tests.ops.test_linear import packed, rows_of

# Where a block keeps its float16 numbers; all other bytes may be anything.
HALVES = {"q4_1": [0, 2], "q5_1": [0, 2], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208]}
HALVES |= {"q2_k": [80, 82], "q3_k": [108], "tq1_0": [52], "tq2_0": [64], "mxfp4": [], "iq1_m": []}


def most_bytes(part):
    """Six-bit steps take a byte each in memory. Q3_K has 16 of them in a block of only 110 bytes."""
    return part.nbytes * (114 / 110 if part.dtype == "q3_k" else 1.03)


@pytest.fixture
def blocks(tmp_path):
    """A matrix of random blocks, or of blocks filled with one byte, and its values."""
    random = np.random.default_rng(0)

    def make(name, outputs, inputs, fill=None, **fields):
        *_, size, block_bytes = BY_DTYPE[name]
        data = random.integers(256, size=(outputs * inputs // size, block_bytes), dtype=np.uint8)
        scales = random.standard_normal((len(data), 1)) / 50
        if fill is not None:
            data[:], scales[:] = fill, 1
        for at in HALVES.get(name, [0]):
            data[:, at : at + 2] = np.float16(random.permutation(scales)).view(np.uint8)
        if name == "mxfp4":
            data[:, 0] = 127 if fill is not None else random.integers(118, 126, len(data))
        if name == "iq1_m":  # Its scale is spread over the top nibbles of four words.
            nibbles = np.float16(scales).view(np.uint16) >> np.arange(0, 16, 4) & 15
            data[:, 49::2] = data[:, 49::2] & 15 | nibbles << 4
        path = tmp_path / f"{name}-{random.integers(2**60)}"
        path.write_bytes(b"pad" + data.tobytes())
        values = as_floats(data, name).reshape(outputs, inputs)
        return TensorRef(name, path, 3, data.size, name, values.shape, **fields), values

    return make


def largest_code(device, name):
    """Winograd's inner product adds a weight to an activation, and the sum must fit a byte."""
    room = dict.fromkeys(("q4_0", "q4_1", "q4_k"), 120) | dict.fromkeys(("q5_0", "q5_1", "q5_k"), 112)
    room |= {"mxfp4": 115, "q6_k": 96}
    return room.get(name, 127) if device.instruction_set == "avx512_zen" else 127


def in_eight_bits(x, largest):
    """Each 32 values of a row, rounded on one scale."""
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    top = np.abs(groups).max(axis=-1, keepdims=True)
    scaled = groups * (np.float32(largest) / top).astype(np.float64)
    return (np.rint(scaled) * (top / np.float32(largest))).reshape(len(x), -1)[:, : x.shape[1]]


def assert_product(device, matrix, x, values):
    """`x` holds values that 8 bits keep exactly, so that only the sums can differ."""
    expected, magnitude = x.astype(np.float64) @ values.T, np.abs(x) @ np.abs(values).T
    bound = 1e-6 * magnitude + 1e-6
    if matrix.parts[0].rounds_scales:
        # With these inputs, each block's scale is rounded to 13 bits of the largest among its 256.
        runs = np.abs(np.pad(values, [(0, 0), (0, -x.shape[1] % 256)])).reshape(len(values), -1, 256)
        bound += 2**-14 * np.abs(x) @ runs.max(axis=-1).repeat(256, axis=1)[:, : x.shape[1]].T
    assert (np.abs(EagerOps(device).linear(x, matrix) - expected) <= bound).all()


def exact_inputs(normal, rows, inputs, largest):
    """Codes over 127. Each 16 have the full range in both kinds of pair, and no 8 sum past 250 in size."""
    codes = np.clip(np.rint(normal(rows, inputs + -inputs % 16) * 12), -20, 20).reshape(rows, -1, 16)
    codes[..., :4] = [largest, 0, 0, -largest]
    return codes.reshape(rows, -1)[:, :inputs] / np.float32(127)


@pytest.mark.parametrize("name", INTEGER_FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 256), (37, 512), (150, 1280)])
def test_product_and_embedding(device, normal, blocks, name, outputs, inputs):
    part, values = blocks(name, outputs, inputs)
    matrix = packed(device, [part])
    assert matrix.parts[0].bytes <= most_bytes(part) * (outputs + 31) / outputs + 64
    np.testing.assert_allclose(rows_of(device, matrix), values, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(
        rows_of(device, packed(device, [part], dtype="float32")), values, rtol=1e-6, atol=1e-6
    )
    for rows in [*range(1, 10), 13, 19, 25, 33, 131]:
        x = exact_inputs(normal, rows, inputs, largest_code(device, name))
        assert_product(device, matrix, x, values)


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_whole_panels_take_hardly_more_than_the_file(device, blocks, name):
    part, _ = blocks(name, 64, 512)
    assert packed(device, [part]).parts[0].bytes <= most_bytes(part)


@pytest.mark.parametrize("name", INTEGER_FORMATS)
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_no_sum_overflows_at_the_extremes(device, blocks, name, fill):
    part, values = blocks(name, 3, 256, fill)
    signs = np.float32(
        [np.resize(pattern, 256) for pattern in ([1], [-1], [1, -1], [1, 1, -1, -1], [1, 0, 0, 1])]
    )
    signs = np.tile(signs, (4, 1))  # Enough rows for the kernels that expand the weights, which must agree.
    matrix, expected = packed(device, [part]), signs @ values.T
    assert np.array_equal(
        EagerOps(device).linear(signs[:5], matrix), EagerOps(device).linear(signs, matrix)[:5]
    )
    # Where sums are bounded, eight inputs of 1 become 31 in 31.25. A sum that wrapped would be far off.
    error = np.abs(EagerOps(device).linear(signs, matrix) - expected)
    assert (error <= 0.01 * np.abs(values).sum(axis=1) + 1e-3).all()


def test_no_sum_overflows_with_the_largest_steps(device, blocks):
    """Every weight of this Q6_K is -128 times -32."""
    part, _ = blocks("q6_k", 1, 256)
    part.path.write_bytes(b"pad" + bytes(192) + b"\x80" * 16 + np.float16(1).tobytes())
    x = np.float32([[1] * 256, [-1] * 256] * 4)
    for rows in 2, 8:
        y = EagerOps(device).linear(x[:rows], packed(device, [part]))
        np.testing.assert_allclose(y, x[:rows, :1] * 256 * 4096, rtol=0.01)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"])
@pytest.mark.parametrize("inputs", [32, 96, 288, 1120])
def test_a_row_may_end_after_any_block(device, normal, blocks, name, inputs):
    part, values = blocks(name, 37, inputs)
    matrix = packed(device, [part])
    np.testing.assert_allclose(rows_of(device, matrix), values, rtol=1e-6, atol=1e-6)
    for rows in 1, 2, 5, 20:
        assert_product(device, matrix, exact_inputs(normal, rows, inputs, largest_code(device, name)), values)


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_a_massive_activation_leaves_other_blocks_their_precision(device, normal, blocks, name):
    """One scale for each 256, as llama.cpp has for K-quants, would err nearly three times as much."""
    (part, values), x = blocks(name, 64, 1024), normal(100, 1024)
    x[:, 7::256] = 200
    actual = EagerOps(device).linear(x, packed(device, [part]))
    plain = in_eight_bits(x, largest_code(device, name)) @ values.T
    assert np.linalg.norm(actual - x @ values.T) <= 1.01 * np.linalg.norm(plain - x @ values.T)


@pytest.mark.parametrize("spread", [1, 25, 100, 1e4])
@pytest.mark.parametrize("inputs", [256, 288])
def test_small_weights_may_meet_large_activations(device, normal, stored, spread, inputs):
    """One block's weights are `spread` times smaller than the rest, and its activations as much larger."""
    weights, x = normal(40, inputs), normal(20, inputs)
    weights[:, 64:96] /= spread
    x[:, 64:96] *= spread
    matrix = packed(device, [stored(weights)], dtype="q4_0")
    expected = x @ rows_of(device, matrix).T
    assert np.linalg.norm(EagerOps(device).linear(x, matrix) - expected) < 0.007 * np.linalg.norm(expected)
    if spread == 1 and device.instruction_set == "avx2":
        assert matrix.parts[0].rounds_scales


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_activations_without_outliers_cost_little_more_than_plain_eight_bits(device, normal, blocks, name):
    """This is the worst ordinary case for the kernels that bound the sum of each eight codes."""
    (part, values), x = blocks(name, 64, 1024), normal(200, 1024)
    actual = EagerOps(device).linear(x, packed(device, [part]))
    plain = in_eight_bits(x, largest_code(device, name)) @ values.T
    is_bounded = name in ("q8_0", "iq4_nl", "iq4_xs") and device.instruction_set in ("avx2", "avx512")
    most = 1.5 if is_bounded else 1.05
    assert np.linalg.norm(actual - x @ values.T) <= most * np.linalg.norm(plain - x @ values.T)


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_heavy_tailed_activations_cost_no_more_than_plain_eight_bits(device, normal, blocks, name):
    (part, values), x = blocks(name, 64, 1024), normal(200, 1024) ** 3
    actual = EagerOps(device).linear(x, packed(device, [part]))
    plain = in_eight_bits(x, largest_code(device, name)) @ values.T
    # On AVX2 these two round each group's scale to a 128th of the largest among 256 inputs.
    most = 1.02 if name in ("q4_k", "q5_k") and device.instruction_set == "avx2" else 1.001
    assert np.linalg.norm(actual - x @ values.T) <= most * np.linalg.norm(plain - x @ values.T)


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
    assert_product(device, matrix, exact_inputs(normal, 14, inputs, largest_code(device, name)), values)


@pytest.mark.parametrize(("name", "most"), [("q4_k", 0.0714), ("q6_k", 0.0178), ("iq4_xs", 0.0768)])
def test_formats_with_runs_are_made_at_load(device, normal, stored, name, most):
    """The bounds are the RMS errors that llama.cpp's quantizer makes on normal weights."""
    weights = normal(64, 1024)
    error = rows_of(device, packed(device, [stored(weights)], dtype=name)) - weights
    assert np.sqrt(np.square(error).mean()) < most
    # Rows of zeros, of one value, and of one sign; and a width that ends inside a run.
    odd = np.stack([np.zeros(300), np.full(300, -2), np.full(300, 3), abs(normal(300))]).astype(np.float32)
    matrix = packed(device, [stored(odd)], dtype=name)
    values = rows_of(device, matrix)
    assert not values[0].any() and np.abs(values - odd).max() < 5 * most
    assert_product(device, matrix, exact_inputs(normal, 20, 300, largest_code(device, name)), values)
    for bad, cause in (np.inf, "not finite"), (1e10, "too large"), (1e30, "too large"):
        with pytest.raises(CheckpointError, match=cause):
            packed(device, [stored(np.float32([[1, bad]]))], dtype=name)


def test_parts_of_different_formats_keep_them(device, normal, blocks):
    first, second = blocks("q4_k", 21, 256)[0], blocks("q6_k", 10, 256)[0]
    x, bias = normal(5, 256), normal(52)
    matrix = packed(device, [first, first, second], bias)
    alone = [EagerOps(device).linear(x, packed(device, [part])) for part in (first, first, second)]
    assert matrix.formats == ["q4_k", "q6_k"]
    assert np.array_equal(EagerOps(device).linear(x, matrix), np.hstack(alone) + bias)


@pytest.mark.parametrize(("gate", "up"), [("iq4_xs", "q4_k"), ("q3_k", "iq2_xxs"), ("float16", "q6_k")])
@pytest.mark.parametrize("outputs", [3, 40, 128])
def test_a_gate_and_up_of_different_formats_keep_them(device, normal, blocks, stored, gate, up, outputs):
    first = stored(normal(outputs, 512), gate) if gate == "float16" else blocks(gate, outputs, 512)[0]
    parts, bias, x = [first, blocks(up, outputs, 512)[0]], normal(2 * outputs), normal(70, 512) / 100
    matrix, ops = packed(device, parts, bias, gated=True), EagerOps(device)
    if outputs == 128:
        assert matrix.parts[0].bytes <= sum(map(most_bytes, parts)) + 64
    gates, ups = np.hsplit(ops.linear(x, packed(device, parts, bias)).astype(np.float64), 2)
    whole = ops.linear(x, matrix)
    np.testing.assert_allclose(whole, gates / (1 + np.exp(-gates)) * ups, rtol=1e-5, atol=1e-6)
    for rows in 1, 3, 7:
        assert np.array_equal(ops.linear(x[:rows], matrix), whole[:rows])


@pytest.mark.parametrize("uneven", [0, 1], ids=["gate", "up"])
def test_either_half_of_a_mixed_matrix_may_have_uneven_blocks(device, normal, blocks, uneven):
    """Its third block is a thousand times smaller than the others, and meets larger activations."""
    parts, x = [blocks(name, 40, 256)[0] for name in ("q4_0", "q5_0")], normal(20, 256) / 100
    data = np.memmap(parts[uneven].path, np.uint8, offset=3).reshape(40, 8, -1)
    data[:, 2, :2].view(np.float16)[:] /= 1000
    x[:, 64:96] *= 1000
    ops, apart = EagerOps(device), packed(device, parts)
    assert not apart.parts[uneven].rounds_scales
    gates, ups = np.hsplit(ops.linear(x, apart).astype(np.float64), 2)
    whole = ops.linear(x, packed(device, parts, gated=True))
    np.testing.assert_allclose(whole, gates / (1 + np.exp(-gates)) * ups, rtol=1e-5, atol=1e-6)


def test_experts_may_mix_formats(device, normal, blocks):
    """Each token takes one expert with a weight of 1, so it must get that expert's own bits."""
    formats = [("iq2_xxs", "iq1_m", "iq3_xxs"), ("q3_k", "q3_k", "q2_k"), ("iq4_xs", "q4_k", "tq1_0")]
    gate_up = [packed(device, [blocks(each, 256, 256)[0] for each in own[:2]], gated=True) for own in formats]
    down = [packed(device, [blocks(own[2], 256, 256)[0]]) for own in formats]
    ops, x, logits = EagerOps(device), normal(40, 256) / 100, normal(40, 3)
    y = ops.experts(x, ops.choose_experts(logits, 1, True), Experts(gate_up, down))
    alone = np.stack(
        [ops.linear(ops.linear(x, first), last) for first, last in zip(gate_up, down, strict=True)]
    )
    assert np.array_equal(y, alone[logits.argmax(axis=1), np.arange(40)])


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_a_ranks_rows_and_columns_stay_packed(device, blocks, name):
    part, values = blocks(name, 20, 768)
    matrix = packed(
        device, [cut_columns(each, range(256, 512)) for each in cut_rows([part] * 2, [range(9, 25)])]
    )
    assert matrix.formats == [name]
    expected = np.concatenate([values[9:], values[:5]])[:, 256:512]
    np.testing.assert_allclose(rows_of(device, matrix), expected, rtol=1e-6, atol=1e-6)


def test_interleaved_heads_are_put_back_in_order(device, blocks):
    part, values = blocks("q8_0", 18, 32, interleaved_head_dim=6)
    order = [head + row for head in (0, 6, 12) for row in (0, 2, 4, 1, 3, 5)]
    assert np.array_equal(rows_of(device, packed(device, [part])), values[order])


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_zeros_stay_zero_and_nan_stays_in_its_row(device, blocks, name):
    x = np.zeros((3, 256), np.float32)
    x[1, 40], x[2, 3] = np.nan, np.inf
    y = EagerOps(device).linear(x, packed(device, [blocks(name, 9, 256)[0]]))
    assert not y[0].any()
    assert not np.isfinite(y[1:]).any()


def test_refusals(device, blocks, stored):
    with pytest.raises(ConfigError, match="already q4_k"):
        packed(device, [blocks("q4_k", 1, 256)[0]], dtype="q8_0")
    with pytest.raises(CheckpointError, match="not finite"):
        packed(device, [stored(np.float32([[1, np.nan]]))], dtype="q4_0")


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_a_table_is_read_from_its_file(blocks, name):
    """As Gemma 4's per-layer embeddings are, which llama-quantize gives the embedding's type."""
    part, values = blocks(name, 5, 768)
    device, ids = CpuDevice(threads=1), np.int32([4, 0, 2])
    batch = Batch(
        ids, np.int32([0, 1, 2]), np.zeros(3, np.int32), None, np.zeros((1, 1), np.int32), history=ids[None]
    )
    by_token = NgramHash(multipliers=[1, 0], sizes=[5], offsets=[0], boundary=0)
    rows = EagerOps(device, batch).ngram_embedding(CpuStore(device).table([part]), by_token)
    np.testing.assert_allclose(rows, values[ids], rtol=1e-6, atol=1e-6)
