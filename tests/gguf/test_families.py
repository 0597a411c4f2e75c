"""The families whose tensors llama.cpp's converter rearranges, against transformers on their sources."""

import gguf
import numpy as np
import pytest

from tailrace import LLM
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.errors import CheckpointError
from tailrace.service.preflight import explain
from tests.gguf.test_answers import prompt, weights_of
from tests.gguf.toys import FAMILY_TOYS, FILES, edited, save_source
from tests.support.truth import scored, transformers_logprobs


def errors(path, source, length=150, **options):
    """Past every window, and every limit on the positions that attention reads."""
    with LLM(path, skip_tokenizer_init=True, max_num_tokens=64, **options) as llm:
        ids, (rows, tokens, ours) = scored(llm, prompt(length), new_tokens=10)
    return np.abs(ours - transformers_logprobs(source, ids)[rows, tokens])


def answers(path):
    with LLM(path, skip_tokenizer_init=True) as llm:
        return scored(llm, prompt(50))


def config_of(tmp_path, toy, changes):
    return Checkpoint.open(str(edited(tmp_path, toy, {f"{toy}.{k}": v for k, v in changes.items()}))).config


def dequantized(path):
    """As transformers has them. The DeepSeek toy has two heads."""
    weights = weights_of(path)
    for name in [name for name in weights if ".k_b_proj" in name]:
        keys = weights.pop(name).reshape(2, 32, 32).swapaxes(1, 2)
        values = weights.pop(name.replace("k_b", "v_b")).reshape(2, 16, 32)
        weights[name.replace("k_b", "kv_b")] = np.concatenate([keys, values], axis=1).reshape(-1, 32).copy()
    return weights


def stored(toy):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(FILES / f"{toy}.gguf").tensors}


@pytest.mark.parametrize("toy", FAMILY_TOYS)
def test_a_file_answers_as_its_source_does(tmp_path, toy):
    error = errors(FILES / f"{toy}.gguf", save_source(tmp_path, toy), dtype="float32", max_seq_len=200)
    assert error.max() < 1e-3


def test_phi3_has_its_short_factors_in_a_short_context(tmp_path):
    assert errors(FILES / "phi3.gguf", save_source(tmp_path, "phi3"), 100).max() < 1e-3


@pytest.mark.parametrize("toy", FAMILY_TOYS)
def test_explain_names_the_native_target(toy):
    args = LlmArgs(model=str(FILES / f"{toy}.gguf"), skip_tokenizer_init=True)
    assert "the native target" in explain(args)["Served by"]


@pytest.mark.parametrize(
    ("toy", "dtype", "modules"),
    [
        ("gpt-oss", "mxfp4", ["mlp.experts.4.up_proj"]),
        ("mixtral-q8_0", "q8_0", ["self_attn.k_proj", "block_sparse_moe.experts.4.w2"]),
        ("deepseek2-q8_0", "q8_0", ["self_attn.k_b_proj", "self_attn.v_b_proj", "mlp.experts.5.up_proj"]),
    ],
)
def test_quantized_weights_stay_as_they_are_stored(tmp_path, toy, dtype, modules):
    path = FILES / f"{toy}.gguf"
    tensors = Checkpoint.open(str(path)).tensors()
    assert {tensors[f"model.layers.1.{module}.weight"].dtype for module in modules} == {dtype}
    source = save_source(tmp_path, toy, None if dtype == "mxfp4" else dequantized(path))
    assert errors(path, source, dtype="float32").max() < 1e-3
    # The bound is that of dense models in test_answers.py. Rounded activations flip some choices of
    # experts, so it is on the median.
    assert np.median(errors(path, source)) < 0.08


def test_fused_projections_are_cut_apart(tmp_path):
    assert "blk.0.attn_qkv.weight" in stored("mixtral-q8_0")
    ours = weights_of(FILES / "mixtral-q8_0.gguf")
    for name, original in weights_of(save_source(tmp_path, "mixtral-q8_0")).items():
        assert np.linalg.norm(ours[name] - original) < 0.01 * np.linalg.norm(original), name


def test_an_older_deepseek_file_has_one_matrix_for_keys_and_values(tmp_path):
    tensors, changes = stored("deepseek2"), {}
    for layer in range(2):
        keys, values = (f"blk.{layer}.attn_{part}_b.weight" for part in "kv")
        both = np.concatenate([tensors[keys].swapaxes(1, 2), tensors[values]], axis=1)
        changes |= {keys: None, values: None, f"blk.{layer}.attn_kv_b.weight": both.reshape(-1, 18)}
    lengths = {"key_length": 22, "value_length": 14, "key_length_mla": None, "value_length_mla": None}
    older = edited(
        tmp_path, "deepseek2", {f"deepseek2.attention.{k}": v for k, v in lengths.items()}, changes
    )
    np.testing.assert_equal(answers(older), answers(FILES / "deepseek2.gguf"))


def test_drafting_layers_and_unused_indexers_are_passed_over(tmp_path):
    extra = dict.fromkeys(["blk.3.nextn.enorm.weight", "blk.1.indexer.k_norm.bias"], np.ones(12, np.float32))
    path = edited(tmp_path, "glm-dsa", {"glm-dsa.block_count": 4, "glm-dsa.nextn_predict_layers": 1}, extra)
    np.testing.assert_equal(answers(path), answers(FILES / "glm-dsa.gguf"))


def test_what_a_file_leaves_unsaid_is_as_in_the_published_models(tmp_path):
    assert config_of(tmp_path, "gemma3", {"block_count": 62})["query_pre_attn_scalar"] == 12 / 2
    rope = config_of(tmp_path, "gpt-oss", {"rope.scaling.yarn_truncate": None})["rope_parameters"]
    assert rope["truncate"] is False
    unlisted = {"attention.indexer.types": None, "block_count": 8}
    for context, expected in (202752, "ffffffff"), (2**20, "fffsssfs"):
        kinds = config_of(tmp_path, "glm-dsa", unlisted | {"context_length": context})["indexer_types"]
        assert "".join(kind[0] for kind in kinds) == expected


@pytest.mark.parametrize(("pattern", "expected"), [(3, "ssfssfs"), ([False] + [True] * 6, "fssssss")])
def test_a_file_may_say_which_layers_have_a_window(tmp_path, pattern, expected):
    kinds = config_of(tmp_path, "gemma3", {"attention.sliding_window_pattern": pattern})["layer_types"]
    assert "".join(kind[0] for kind in kinds) == expected


@pytest.mark.parametrize(
    ("toy", "key", "value", "message"),
    [
        ("deepseek2", "expert_gating_func", 1, "expert_gating_func to 1.*softmax"),
        ("deepseek2", "expert_gating_func", None, "has no deepseek2.expert_gating_func"),
        ("deepseek2", "attention.temperature_scale", 0.1, "temperature_scale to 0.1"),
        ("deepseek2", "rope.scaling.type", "linear", "yarn_log_multiplier to 0.07"),
        ("glm-dsa", "expert_gating_func", 1, "expert_gating_func to 1"),
        ("glm-dsa", "attention.indexer.types", [True], "has 1 entries for 3 layers"),
        ("glm-dsa", "nextn_predict_layers", 3, "nextn_predict_layers to 3"),
        ("gemma3", "final_logit_softcapping", 30.0, "final_logit_softcapping to 30"),
        ("gpt-oss", "rope.freq_base_swa", 100.0, "freq_base_swa to 100"),
        ("phi3", "rope.dimension_count", 14, "is 14, but must be even and within"),
        ("phi3", "rope.dimension_count", 4, "must hold 2 positive numbers"),
        ("qwen3moe", "expert_count", 4, r"shape \[5, .*not a stack of 4 experts"),
        ("qwen3moe", "expert_weights_scale", 2.0, "expert_weights_scale to 2"),
        ("qwen3moe", "expert_used_count", None, "lacks the key 'qwen3moe.expert_used_count'"),
        ("qwen4exp", "attention.compress_ratios", [0, 0], r"compress_ratios to \[0, 0\]"),
        ("qwen4exp", "hyper_connection.low_rank", 9, r"has 13 rows, but its parts have 9 \+ 3"),
        ("qwen4exp", "ple.layers", [0, 1], r"ple.layers to \[0, 1\]"),
    ],
)
def test_a_key_is_refused_by_name(tmp_path, toy, key, value, message):
    with pytest.raises(CheckpointError, match=message):
        config_of(tmp_path, toy, {key: value})


@pytest.mark.parametrize(
    ("toy", "name"), [("phi3", "rope_factors_long.weight"), ("qwen4exp", "per_layer_token_embd.weight")]
)
def test_a_missing_tensor_is_named(tmp_path, toy, name):
    with pytest.raises(CheckpointError, match=f"lacks the tensor '{name}'"):
        Checkpoint.open(str(edited(tmp_path, toy, {}, {name: None})))


@pytest.mark.parametrize(
    ("texts", "ends"), [(["<|end|>", "<|return|>", "<|call|>"], {437, 438}), (["<|end|>", "A!", "B!"], {436})]
)
def test_the_end_of_a_message_ends_no_turn_of_gpt_oss(tmp_path, texts, ends):
    tokens = list(Checkpoint.open(str(FILES / "llama3.gguf")).tokenizer_origin["tokenizer.ggml.tokens"])
    tokens[436:439] = texts
    checkpoint = Checkpoint.open(str(edited(tmp_path, "llama3", {"tokenizer.ggml.tokens": tokens})))
    assert set(checkpoint.generation.eos_token_ids) & {436, 437, 438} == ends
