"""What GGUF's keys become, and which of them are refused."""

import math

import numpy as np
import pytest

from tailrace import LLM
from tailrace.checkpoint import Checkpoint, GenerationDefaults
from tailrace.errors import CheckpointError
from tests.gguf.toys import FILES, edited


@pytest.fixture
def opened(tmp_path):
    return lambda *arguments: Checkpoint.open(str(edited(tmp_path, *arguments)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "gemma2"}, "architecture 'gemma2'; supported: llama, qwen2, qwen3"),
        ({"general.type": "adapter"}, "is not a model: its general.type is 'adapter'"),
        ({"llama.expert_shared_count": 1}, "llama.expert_shared_count to 1"),
        ({"prism.hadamard.version": 1}, "sets prism.hadamard.version"),
        ({"llama.attention.causal": False}, "llama.attention.causal to False"),
        ({"llama.attention.value_length": 8}, "llama.attention.value_length to 8"),
        ({"llama.rope.dimension_count": 6}, "llama.rope.dimension_count to 6"),
        ({"llama.rope.scaling.type": "longrope"}, "RoPE scaling of type 'longrope'"),
        ({"llama.rope.scaling.type": "yarn"}, "YaRN and rope_freqs.weight"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "attn_factor without YaRN"),
        ({"llama.attention.head_count": [4, 2]}, "'llama.attention.head_count' cannot be"),
        ({"llama.block_count": None}, "lacks the key 'llama.block_count'"),
        ({"llama.block_count": 1}, "does not call for: 'model.layers.1."),
        ({"general.sampling.mirostat": 2}, r"edited.gguf sets general.sampling.mirostat.*'trtllm'"),
        ({"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 64}, "penalty_last_n"),
        ({"general.sampling.top_p": 2.0}, "'general.sampling.top_p' cannot be 2.0"),
    ],
)
def test_a_key_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(edited(tmp_path, "llama3", changes), generation_config="auto")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "does not call for: 'blk.0.attn_sinks.weight'"),
        ({"model.norm.weight": np.ones(24, np.float32)}, "'model.norm.weight' under two names"),
        ({"blk.0.attn_k.weight": np.ones((20, 24), np.float32)}, "20 rows, which do not divide into heads"),
        ({"rope_freqs.weight": np.zeros(6, np.float32)}, "must hold 6 positive numbers"),
        ({"rope_freqs.weight": np.ones(5, np.float32)}, "must hold 6 positive numbers"),
        ({"token_embd.weight": None}, "lacks the tensor 'token_embd.weight'"),
    ],
)
def test_a_tensor_is_refused_by_name(tmp_path, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(edited(tmp_path, "llama3", {}, tensors))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"scaling.type": "none"}, {"rope_type": "default"}),
        ({"scaling.factor": 0.0}, {"rope_type": "default"}),
        ({"scaling.type": None}, {"rope_type": "linear", "factor": 3}),
        ({"scaling.factor": None, "scale_linear": 2.0}, {"rope_type": "linear", "factor": 2}),
        (
            {"scaling.type": "yarn", "scaling.attn_factor": 0.5},
            {
                "rope_type": "yarn",
                "factor": 3,
                "original_max_position_embeddings": 2048,
                "attention_factor": pytest.approx(0.5 + 0.05 * math.log(3)),
            },
        ),
    ],
)
def test_rope_keys_mean_what_they_do_in_llama_cpp(opened, keys, expected):
    config = opened("mistral", {f"llama.rope.{key}": value for key, value in keys.items()}).config
    assert config["rope_parameters"] == {"rope_theta": 10000} | expected


def test_linear_scaling_adds_to_llama_3s(opened):
    plain, scaled = (
        opened("llama3", keys).config["rope_parameters"]["divisors"]
        for keys in ({}, {"llama.rope.scaling.factor": 2.0})
    )
    assert (plain[0], plain[-1]) == (1, 8)
    assert scaled == [2 * divisor for divisor in plain]


def test_a_sliding_window_makes_a_llama_a_mistral(opened):
    config = opened("mistral", {"llama.attention.sliding_window": 64}).config
    assert (config.architecture, config["sliding_window"]) == ("MistralForCausalLM", 64)
    with pytest.raises(CheckpointError, match=r"qwen2\.attention\.sliding_window to 64"):
        opened("qwen2", {"qwen2.attention.sliding_window": 64})


def test_generation_defaults_come_through_the_converter():
    checkpoint = Checkpoint.open(str(FILES / "llama3.gguf"))
    tokens = checkpoint.tokenizer_origin["tokenizer.ggml.tokens"]
    ends = (tokens.index("</s>"), tokens.index("<|endoftext|>"))
    assert checkpoint.generation == GenerationDefaults(ends, temperature=0.6, top_p=0.9, top_k=20)


def test_every_end_token_stops_a_generation(opened):
    keys = {"tokenizer.ggml.eot_token_id": 7, "tokenizer.ggml.eom_token_id": 9}
    assert opened("llama", keys).generation.eos_token_ids == (2, 7, 9)


def test_llama_cpps_spellings_of_off(opened):
    keys = {"temp": -1.0, "top_k": -1, "penalty_repeat": 1.5, "penalty_last_n": 0, "mirostat": 0}
    generation = opened("llama", {f"general.sampling.{key}": value for key, value in keys.items()}).generation
    assert generation == GenerationDefaults((2,), temperature=0, top_k=0)
