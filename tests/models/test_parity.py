"""Each family against transformers, at toy size."""

import numpy as np
import pytest
import transformers

from tailrace import LLM
from tailrace.backends.dry_run import CountingStore, DummyWeights
from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models import resolve_target
from tailrace.ops.cpu import instruction_sets
from tailrace.ops.graph import Tracer
from tests.support.toy import FAMILIES, OWN_SIZES, TOY, edit_config, save_toy
from tests.support.truth import scored, transformers_logprobs

PROMPT = np.random.default_rng(0).integers(TOY["vocab_size"], size=300).tolist()
LARGE_FAMILIES = ("deepseek_v3", "gemma4", "glm_moe_dsa", "qwen4_exp")
LARGE_FAMILIES += ("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe")
LARGE_FAMILIES += ("deepseek_v32", "glm4_moe", "minimax_m2", "nemotron_h")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def largest_error(folder, **options):
    with LLM(folder, skip_tokenizer_init=True, modeling_v2="require", max_num_tokens=100, **options) as llm:
        ids, (rows, tokens, ours) = scored(llm, PROMPT, new_tokens=40)
    return np.abs(ours - transformers_logprobs(folder, ids)[rows, tokens]).max()


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, monkeypatch, family, isa):
    monkeypatch.setenv("TAILRACE_ISA", isa)
    assert largest_error(save_toy(tmp_path, family)) < 1e-3


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6, "head_dim": 40}),
        ("llama", {"shard_size": "50KB"}),
        ("mistral", {"sliding_window": 37}),
        ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
        ("smollm3", {"no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True, "head_dim": 32}),
        (
            "qwen3",
            {
                "use_sliding_window": True,
                "sliding_window": 9,
                "layer_types": ["sliding_attention", "full_attention"],
            },
        ),
    ],
    ids=str,
)
def test_variant(tmp_path, family, config):
    assert largest_error(save_toy(tmp_path, family, **config)) < 1e-3


@pytest.mark.parametrize(
    "written",
    [
        {},
        {"rope_theta": 500, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500}},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3}},
        {"rope_theta": 500.0, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 9000.0}},
        {
            "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64},
            "original_max_position_embeddings": 99,
        },
        {"rope_scaling": YARN | {"type": "yarn"}},
        {"rope_scaling": YARN | {"factor": None, "truncate": False, "beta_fast": 20.0, "beta_slow": 2.0}},
        {"rope_parameters": YARN | {"attention_factor": 0.8}},
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.5}},
    ],
    ids=str,
)
def test_rope_as_old_and_new_configs_write_it(tmp_path, written):
    assert largest_error(edit_config(save_toy(tmp_path), drop=["rope_parameters"], **written)) < 1e-3


def test_rope_under_its_new_key_gives_the_same_bits(tmp_path):
    def logprobs(**written):
        edit_config(tmp_path, drop=["rope_parameters", "rope_theta"], **written)
        with LLM(tmp_path, skip_tokenizer_init=True) as llm:
            return scored(llm, (PROMPT * 4)[:1000])[1][2].tolist()

    save_toy(tmp_path)
    new = logprobs(rope_parameters={"rope_type": "default", "rope_theta": 100000})
    assert new == logprobs(rope_theta=100000) != logprobs()


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in LARGE_FAMILIES])
def test_sparse_config_takes_the_defaults_of_transformers(tmp_path, family):
    kv_heads, head_dim = {
        "mistral": (8, 2),
        "ministral3": (8, 128),
        "mixtral": (8, 2),
        "qwen3": (32, 128),
        "qwen3_moe": (4, 2),
        "gpt_oss": (8, 64),
        "gemma3": (4, 256),
        "smollm3": (4, 2),
    }.get(family, (32, 2))
    save_toy(
        tmp_path,
        family,
        hidden_size=64,
        num_attention_heads=32,
        head_dim=head_dim,
        num_key_value_heads=kv_heads,
    )
    optional = """head_dim num_key_value_heads rms_norm_eps rope_parameters hidden_act tie_word_embeddings
        max_position_embeddings sliding_window use_sliding_window layer_types attention_bias mlp_bias
        no_rope_layers"""
    assert largest_error(edit_config(tmp_path, drop=optional.split())) < 1e-3


@pytest.mark.parametrize("family", LARGE_FAMILIES)
def test_a_large_family_has_the_defaults_of_transformers(family):
    """Too large to build, so the tensors and the ops are held against those of the config written out."""
    kind = getattr(transformers, f"{FAMILIES[family]}ForCausalLM")
    given = {
        "vocab_size": 9,
        "hidden_size": 32,
        "intermediate_size": 8,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
    }
    if family == "qwen4_exp":
        given |= {key: value for key, value in OWN_SIZES[family].items() if key.startswith("indexer")}
        given |= {
            "ple_layer_ids": [2],
            "eos_token_id": 2,
            "indexer_head_dim": 256,
            "ngram_vocab_size_base": 9,
        }

    def described(values):
        config, tracer = ModelConfig(values | {"architectures": [kind.__name__]}), Tracer()
        weights = DummyWeights(config, CountingStore(config, LlmArgs(model="m")))
        model = resolve_target(config, LlmArgs(model="m"))(config, weights)
        model.forward(tracer, model.embed(tracer))
        return (
            weights.asked,
            model.default_context,
            [(node.op, node.width, repr(node.settings)) for node in tracer.nodes],
        )

    assert described(given) == described(kind.config_class(**given).to_dict())


def test_window_that_is_switched_off_is_not_applied(tmp_path):
    edit_config(save_toy(tmp_path, "qwen2"), drop=["layer_types"], sliding_window=5, max_window_layers=0)
    assert largest_error(tmp_path) < 1e-3


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_checkpoint(tmp_path, monkeypatch, dtype, isa):
    monkeypatch.setenv("TAILRACE_ISA", isa)
    save_toy(tmp_path, "qwen2", dtype=dtype)
    exact, theirs = (transformers_logprobs(tmp_path, PROMPT, name) for name in ("float32", dtype))
    with LLM(tmp_path, skip_tokenizer_init=True) as llm:
        _, (rows, tokens, ours) = scored(llm, PROMPT)
    assert np.abs(ours - exact[rows, tokens]).mean() <= np.abs(theirs - exact)[rows, tokens].mean()
    assert largest_error(tmp_path, dtype="float32") < 1e-3


def test_eight_bit_cache_stays_closer_than_transformers_in_bf16(tmp_path):
    save_toy(tmp_path, "qwen3", dtype="bfloat16")
    exact, theirs = (transformers_logprobs(tmp_path, PROMPT, name) for name in ("float32", "bfloat16"))
    with LLM(tmp_path, skip_tokenizer_init=True, kv_cache_config={"dtype": "int8"}) as llm:
        _, (rows, tokens, ours) = scored(llm, PROMPT)
    assert 1e-3 < np.abs(ours - exact[rows, tokens]).mean() <= np.abs(theirs - exact)[rows, tokens].mean()
