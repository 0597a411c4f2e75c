"""Scaling some weights up by a power of two and others down changes no result, so it must not change ours."""

import gguf
import numpy as np
import pytest
import torch

from tailrace import LLM, ConfigError, SamplingParams
from tailrace.backends.cpu import CpuBackend
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.extremes import find_extreme_layers
from tailrace.config import LlmArgs
from tailrace.errors import CheckpointError
from tailrace.ops.cpu import CpuDevice
from tests.gguf import toys as gguf_toys
from tests.quantized import toys as quantized_toys
from tests.support.adapters import write_adapter
from tests.support.models import EMBEDDER, SMOL, smol_folder
from tests.support.ranks import forked_ranks, prompt, split
from tests.support.rescaled import KEYS, VALUE_CHANNEL, VALUES, columns, rescaled, rows
from tests.support.speculation import save_predicting_toy
from tests.support.toy import FAMILIES, save_toy
from tests.support.truth import scored, transformers_logprobs

BOTH_WAYS = pytest.mark.parametrize("exponent", [20, -20])
LATENT = [("kv_a_layernorm.weight", 1), ("kv_b_proj.weight", -1)]
MLP_CHANNEL = [("up_proj.weight", 1, rows(3, 4)), ("down_proj.weight", -1, columns(3, 4))]
CASES = {
    "values": ("llama", VALUES),
    "keys": ("llama", KEYS),
    "one head": ("llama", [("v_proj.weight", 1, rows(12, 24)), ("o_proj.weight", -1, columns(36, 72))]),
    "one value channel": ("llama", VALUE_CHANNEL),
    "one rotated pair": (
        "llama",
        [("k_proj.weight", 1, rows(5, 12, 6)), ("q_proj.weight", -1, rows(5, 36, 6))],
    ),
    "biases": ("qwen2", [*VALUES, ("v_proj.bias", 1)]),
    "head norms": ("qwen3", [("k_norm.weight", 1), ("q_norm.weight", -1)]),
    "fused": ("phi3", [("qkv_proj.weight", 1, rows(96, 120)), ("o_proj.weight", -1)]),
    "sliding window": ("gemma3", VALUES),
    "latent": ("deepseek_v3", LATENT),
    "rope key": (
        "deepseek_v3",
        [
            ("kv_a_proj_with_mqa.weight", 1, rows(44, 56)),
            ("q_b_proj.weight", -1, *(rows(22 * head + 10, 22 * head + 22) for head in range(6))),
        ],
    ),
    "indexer": ("glm_moe_dsa", [("indexer.k_norm.weight", 1), ("indexer.k_norm.bias", 1)]),
}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    saved = {}

    def toy(family):
        if family not in saved:
            saved[family] = save_toy(tmp_path_factory.mktemp(family), family, dtype="bfloat16")
        return saved[family]

    return toy


@pytest.fixture(autouse=True)
def floats(monkeypatch):
    """The portable kernels keep 16-bit weights and KV as floats, on every processor."""
    monkeypatch.setenv("TAILRACE_ISA", "portable")


@pytest.fixture
def int16(floats, monkeypatch):
    monkeypatch.delenv("TAILRACE_ISA")
    if not CpuDevice(1).has_int16:
        pytest.skip("this processor's kernels have no int16")


def error_of(llm, original):
    """The upper quartile, since rounding may change an expert or an indexer's choice at a few positions."""
    with llm:
        ids, (places, tokens, ours) = scored(llm, prompt(70), new_tokens=4)
    return np.quantile(np.abs(ours - transformers_logprobs(original, ids)[places, tokens]), 0.75)


def load(folder, **options):
    return LLM(folder, **{"skip_tokenizer_init": True, "device": "cpu", "modeling_v2": "require"} | options)


def block_format(folder, **options):
    args = LlmArgs(model=str(folder), device="cpu", skip_tokenizer_init=True, **options)
    return CpuBackend(Checkpoint.open(str(folder)), args).info.block_format


@BOTH_WAYS
@pytest.mark.parametrize("case", CASES)
def test_the_answer_is_the_same(toy, tmp_path, case, exponent):
    family, changes = CASES[case]
    assert error_of(load(rescaled(toy(family), tmp_path / "m", changes, exponent)), toy(family)) < 1e-4


@pytest.mark.parametrize("exponent", [20, -20])
@pytest.mark.parametrize("case", [*CASES, "mlp"])
def test_int16_is_left_where_it_would_lose_a_channel(int16, toy, tmp_path, case, exponent):
    family, changes = CASES.get(case, ("llama", MLP_CHANNEL))
    where = ["model.layers.0.mlp."] * (case == "mlp")
    folder = rescaled(toy(family), tmp_path / "m", changes, exponent, *where)
    assert error_of(load(folder), toy(family)) < 1.5 * error_of(load(toy(family)), toy(family))


@pytest.mark.parametrize(("case", "exponent"), [("keys", -20), ("one value channel", -20)])
def test_int16_on_autodeploy(int16, toy, tmp_path, case, exponent):
    original = toy("llama")
    folder = rescaled(original, tmp_path / "m", CASES[case][1], exponent)
    errors = [error_of(load(each, modeling_v2="off"), original) for each in (folder, original)]
    assert errors[0] < 1.5 * errors[1]


def test_ordinary_models_get_an_int16_cache_unless_they_have_mla(int16, toy):
    folders = smol_folder(), toy("qwen3"), toy("gemma3"), toy("deepseek_v3")
    assert [block_format(each)["KV type"] for each in folders] == ["int16"] * 3 + ["float16"]


@BOTH_WAYS
def test_sparse_attention(toy, tmp_path, exponent):
    folder = rescaled(toy("qwen4_exp"), tmp_path / "m", VALUES, exponent, "model.layers.1.self_attn.")
    assert error_of(load(folder), toy("qwen4_exp")) < 1e-4


@BOTH_WAYS
def test_the_norm_before_attention(toy, tmp_path, exponent):
    changes = [("input_layernorm.weight", 1), *((f"self_attn.{name}_proj.weight", -1) for name in "qko")]
    folder = rescaled(toy("llama"), tmp_path / "m", changes, exponent, "model.layers.0.")
    assert error_of(load(folder), toy("llama")) < 1e-4


def test_a_large_bias_alone(toy, tmp_path):
    folder = rescaled(toy("qwen2"), tmp_path / "m", [("v_proj.bias", 1), ("o_proj.weight", -1)], 20)
    assert error_of(load(folder), folder) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_ordinary_models_keep_float16(toy, family):
    assert block_format(toy(family))["KV type"] == "float16"


@pytest.mark.parametrize("name", ["k_proj.weight", "v_proj.weight"])
@pytest.mark.parametrize("exponent", [-20, -1000])
def test_a_dead_head_changes_no_format(toy, tmp_path, name, exponent):
    folder = rescaled(toy("llama"), tmp_path / "m", [(name, 1, rows(0, 12))], exponent)
    formats = block_format(folder, quantization="q8_0")
    assert (formats["KV type"], formats["weight formats"]) == ("float16", "q8_0")


@BOTH_WAYS
def test_an_mtp_layer_counts_only_if_it_runs(tmp_path, exponent):
    original = save_predicting_toy(tmp_path / "original", "deepseek_v3", dtype="bfloat16")
    folder = rescaled(original, tmp_path / "m", LATENT, exponent, "model.layers.2.self_attn.")
    args = LlmArgs.parse({"model": str(folder), "speculative_config": {"decoding_type": "MTP"}})
    assert block_format(folder)["KV type"] == "float16"
    assert block_format(folder, speculative_config=args.speculative_config)["KV type"] == "float32"


@BOTH_WAYS
@pytest.mark.parametrize("options", [{"quantization": "q8_0"}, {"dtype": "float16"}], ids=str)
@pytest.mark.parametrize("case", ["values", "keys", "one value channel", "one rotated pair", "mlp"])
def test_conversion_at_load(toy, tmp_path, case, options, exponent):
    original = toy("llama")
    if case == "mlp":
        folder = rescaled(original, tmp_path / "m", MLP_CHANNEL, exponent, "model.layers.0.mlp.")
    else:
        folder = rescaled(original, tmp_path / "m", CASES[case][1], exponent)
    assert error_of(load(folder, **options), original) < 1.5 * error_of(load(original, **options), original)
    assert set(block_format(folder, **options)["weight formats"].split(" + ")) == {
        "bfloat16",
        *options.values(),
    }


@BOTH_WAYS
def test_fp8_weights_whose_scales_are_beyond_float16(tmp_path, exponent):
    original = quantized_toys.FILES / "modelopt"
    folder = rescaled(original, tmp_path / "m", [(f"{name}_scale", way) for name, way in VALUES], exponent)
    with load(folder) as ours, load(original, dtype="float32") as truth:
        (*_, found), (*_, expected) = (scored(llm, prompt(70), alternatives=0)[1] for llm in (ours, truth))
    assert np.abs(found - expected).max() < 0.02


@BOTH_WAYS
def test_quantized_gguf(tmp_path, exponent):
    """Only its norms can be scaled so far. The probe goes through quantized matrices."""
    original = gguf_toys.FILES / "q8_0.gguf"
    name = "blk.0.attn_norm.weight"
    (norm,) = (each.data for each in gguf.GGUFReader(original).tensors if each.name == name)
    path = gguf_toys.edited(tmp_path, "q8_0", tensors={name: norm * np.float32(2.0**exponent)})
    assert [block_format(each)["KV type"] for each in (original, path)] == ["float16", "float32"]


@BOTH_WAYS
def test_int8_has_the_range_but_not_for_one_channel(toy, tmp_path, exponent):
    original, options = toy("llama"), {"kv_cache_config": {"dtype": "int8"}}
    folder = rescaled(original, tmp_path / "whole", KEYS + VALUES, exponent)
    assert error_of(load(folder, **options), original) == error_of(load(original, **options), original)
    with pytest.raises(ConfigError, match="'int8' cannot be used: the values of layer 0 have channels"):
        load(rescaled(original, tmp_path / "channel", VALUE_CHANNEL, exponent), **options)


@pytest.mark.parametrize(("case", "exponent"), [("values", 20), ("keys", -20), ("one value channel", -20)])
def test_autodeploy(toy, tmp_path, case, exponent):
    original = toy("llama")
    folder = rescaled(original, tmp_path / "m", CASES[case][1], exponent)
    assert error_of(load(folder, modeling_v2="off"), original) < 1e-4


@pytest.mark.slow
def test_autodeploy_with_narrow_formats(toy, tmp_path):
    original, options = toy("llama"), {"modeling_v2": "off", "quantization": "q8_0"}
    folder = rescaled(original, tmp_path / "m", VALUE_CHANNEL, 20)
    assert error_of(load(folder, **options), original) < error_of(load(original, **options), original)
    with pytest.raises(ConfigError, match="'int8' cannot be used: the values of attention layer 0"):
        load(folder, modeling_v2="off", kv_cache_config={"dtype": "int8"})


@pytest.mark.parametrize("layout", ["tp2", pytest.param("pp2", marks=pytest.mark.slow)])
def test_ranks_agree_though_one_has_the_large_values(toy, tmp_path, layout):
    folder = rescaled(toy("llama"), tmp_path / "m", CASES["one head"][1], 20)
    with forked_ranks():
        assert error_of(split(folder, layout), toy("llama")) < 1e-4


def test_an_adapter_that_outgrows_the_cache_is_refused(toy, tmp_path):
    def enlarge(tensors):
        tensors["base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"] *= 2**20

    options = {"lora_config": {"lora_dir": [str(write_adapter(tmp_path / "a", toy("llama"), edit=enlarge))]}}
    with pytest.raises(CheckpointError, match=r"the values of layer 1 can reach .* dtype float32"):
        load(toy("llama"), **options)
    load(toy("llama"), dtype="float32", **options).shutdown()


@BOTH_WAYS
def test_an_encoder(tmp_path, exponent):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 42, "intermediate_size": 50, "num_attention_heads": 3, "num_hidden_layers": 2}
    model = transformers.BertModel(transformers.BertConfig(**sizes, initializer_range=0.2)).bfloat16()
    model.save_pretrained(original := tmp_path / "original")
    transformers.AutoTokenizer.from_pretrained(EMBEDDER).save_pretrained(original)
    changes = [("self.value.weight", 1), ("self.value.bias", 1), ("output.dense.weight", -1)]
    folder = rescaled(original, tmp_path / "m", changes, exponent, "encoder.layer.1.attention.")
    with LLM(folder, device="cpu") as ours, LLM(original, device="cpu", dtype="float32") as truth:
        np.testing.assert_allclose(*(llm.embed(["The mill race"]) for llm in (ours, truth)), atol=1e-5)


def test_a_real_model_keeps_its_formats():
    assert block_format(smol_folder())["KV type"] == "float16"
    tensors = Checkpoint.open(str(smol_folder())).tensors().values()
    assert not find_extreme_layers(tensors, LlmArgs(model=SMOL, quantization="q8_0")).causes


@pytest.mark.slow
def test_a_real_model_gives_the_same_text(tmp_path, monkeypatch):
    monkeypatch.delenv("TAILRACE_ISA")
    folder = rescaled(smol_folder(), tmp_path / "m", VALUES, 20, "model.layers.11.self_attn.")
    texts = []
    for each in folder, smol_folder():
        with LLM(each, device="cpu") as llm:
            texts.append(llm.generate("A water mill works by", SamplingParams(max_tokens=32)).outputs[0].text)
    assert texts[0] == texts[1]
