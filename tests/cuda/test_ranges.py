"""Models whose keys and values are beyond float16's range. See also tests/models/test_ranges.py."""

import pytest

from tailrace import ConfigError, DeviceError
from tailrace.errors import CheckpointError
from tests.cuda.harness import DEVICE
from tests.cuda.test_engine import HALF_ERROR, SMALL, engine, errors
from tests.support.adapters import write_adapter
from tests.support.rescaled import KEYS, VALUES, columns, rescaled, rows
from tests.support.toy import save_toy


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_toy(tmp_path_factory.mktemp("original"), dtype="bfloat16", **SMALL)


@pytest.mark.parametrize(("changes", "exponent"), [(VALUES, 20), (KEYS, -20)])
def test_the_answer_is_the_same(original, tmp_path, changes, exponent):
    assert errors(rescaled(original, tmp_path / "m", changes, exponent), original).mean() < HALF_ERROR


def test_float16_weights_get_wider_activations(tmp_path):
    """Every weight fits float16, but the values, which are a product of two, do not."""
    original = save_toy(tmp_path / "original", dtype="float16", **SMALL)
    changes = [("input_layernorm.weight", 1), *((f"self_attn.{name}_proj.weight", -1) for name in "qk")]
    changes.append(("self_attn.v_proj.weight", 1))
    folder = rescaled(original, tmp_path / "m", changes, 9, "model.layers.0.")
    assert errors(folder).mean() < HALF_ERROR


def test_an_extreme_layer_is_not_quantized(original, tmp_path):
    folder = rescaled(original, tmp_path / "m", VALUES, 20)
    assert errors(folder, original, quantization="q8_0").mean() < max(HALF_ERROR, 0.02)


def test_float16_is_refused_if_it_is_asked_for(original, tmp_path):
    with pytest.raises(DeviceError, match="dtype 'float16' cannot be used on a GPU"):
        engine(rescaled(original, tmp_path / "m", VALUES, -20), dtype="float16")


@pytest.mark.skipif(not DEVICE.has_fp8, reason="needs Hopper")
def test_fp8_is_refused_for_one_large_channel(original, tmp_path):
    changes = [("v_proj.weight", 1, rows(5, 6)), ("o_proj.weight", -1, columns(5, None, 12))]
    with pytest.raises(ConfigError, match="'fp8' cannot be used: the values of layer 0 have channels"):
        engine(rescaled(original, tmp_path / "m", changes, 20), kv={"dtype": "fp8"})


def test_an_adapter_that_outgrows_float16_is_refused(original, tmp_path):
    def enlarge(tensors):
        tensors["base_model.model.model.layers.0.self_attn.k_proj.lora_B.weight"] *= 2**20

    adapter = write_adapter(tmp_path / "a", original, edit=enlarge)
    with pytest.raises(CheckpointError, match="the keys of layer 0 can reach"):
        engine(original, dtype="float16", lora_config={"lora_dir": [str(adapter)]})


@pytest.mark.slow
def test_autodeploy(original, tmp_path):
    folder = rescaled(original, tmp_path / "m", VALUES, 20)
    assert errors(folder, original, modeling_v2="off").mean() < HALF_ERROR
