import json

import pytest

from benchmarks.slices import SLICES
from tailrace import LLM
from tests.cli.test_command import tailrace
from tests.support.toy import edit_config, save_toy

GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "vocab_size": 201088,
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "mxfp4"},
}


def explain(*arguments):
    result = tailrace("explain", *arguments, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    return {
        name: text.strip() for name, _, text in (line.partition(":") for line in result.stdout.splitlines())
    }


def test_a_config_is_enough(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_20B))
    lines = explain(tmp_path, "--max_seq_len", 1000)
    assert lines["Served by"] == "the native target GptOss"
    assert lines["Weights"] == "about 13.8 GB"  # The size of its published files.
    assert lines["Cannot load"].startswith("The folder has no weights and no tokenizer.")
    each, total = lines["KV cache"].split("; ")
    assert each == "24,576 bytes a token, and 3 MB of windows for each sequence"
    assert total == "28 MB for one context of 1,000 tokens"


@pytest.mark.parametrize("quantization", [None, "q4_0"])
def test_the_weights_are_what_a_load_takes(smol, quantization, monkeypatch):
    monkeypatch.setenv("TAILRACE_ISA", "portable")  # The estimate leaves out the scales of int16.
    size = explain(smol, "--set", f"quantization={quantization or 'null'}")["Weights"].removeprefix("about ")
    with LLM(smol, quantization=quantization, skip_tokenizer_init=True, device="cpu") as llm:
        assert f"weights {size} in" in llm._service.info.summary


def test_a_prediction_layer_is_counted(tmp_path):
    folder = save_toy(tmp_path, "deepseek_v3")
    (folder / "model.safetensors").unlink()  # transformers saves no MTP layer.
    plain, more = explain(folder), explain(folder, "--set", "speculative_config.decoding_type=MTP")
    assert [each["KV cache"].split()[0] for each in (plain, more)] == [str(n * (44 + 12) * 4) for n in (2, 3)]


def test_the_fallback_and_its_reason(tmp_path):
    edit_config(save_toy(tmp_path, vocab_size=50000), hidden_act="gelu")
    (tmp_path / "model.safetensors").unlink()
    lines = explain(tmp_path)
    assert (lines["Served by"], lines["Weights"]) == ("autodeploy", "about 29 MB")
    assert "hidden_act" in lines["Because"]
    refused = tailrace("explain", tmp_path, "--modeling_v2", "require")
    assert refused.returncode == 1 and "hidden_act" in refused.stderr


@pytest.mark.parametrize(
    ("name", "depth", "cache"),
    [
        ("deepseek-v3", 61, "70,272 bytes a token; "),  # The 70 KB that its authors give.
        ("qwen4-exp", 48, "25,344 bytes a token, and 118 MB of recurrent state for each sequence; "),
    ],
)
def test_compressed_caches_and_states(tmp_path, name, depth, cache):
    (tmp_path / "config.json").write_text(
        json.dumps(SLICES[name] | {"num_hidden_layers": depth, "dtype": "bfloat16"})
    )
    assert explain(tmp_path)["KV cache"].startswith(cache)
