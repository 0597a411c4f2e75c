"""Adapters that PEFT saved, against PEFT."""

import numpy as np
import pytest

from tailrace import LLM, CheckpointError, LoRARequest
from tailrace.checkpoint.lora import PeftAdapter
from tailrace.ops.cpu import instruction_sets
from tests.gguf.test_answers import weights_of
from tests.gguf.toys import FILES, TOY_OF_TYPE, save_source
from tests.images.toys import save_toy as save_toy_with_tower
from tests.support.adapters import PROJECTIONS, peft_logprobs, prompt, save_with_peft, write_adapter
from tests.support.native import require_native_targets  # noqa: F401
from tests.support.toy import save_toy
from tests.support.truth import scored, transformers_logprobs


def errors(model, source, adapter, **options):
    """Ours against PEFT's, and for scale, the base model's against PEFT's."""
    config = {"check_base_model": model == source}
    with LLM(
        model, skip_tokenizer_init=True, max_num_tokens=40, threads=1, lora_config=config, **options
    ) as llm:
        ids, (rows, tokens, ours) = scored(llm, prompt(70), 6, lora_request=LoRARequest("a", 1, adapter))
    truth = peft_logprobs(source, adapter, ids)[rows, tokens]
    return np.abs(ours - truth), np.abs(transformers_logprobs(source, ids)[rows, tokens] - truth)


def assert_matches(model, source, adapter):
    ours, without = errors(model, source, adapter)
    assert ours.max() < 1e-3
    assert without.max() > 0.1


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "r": 33},
        {
            "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.up_proj": 9},
            "alpha_pattern": {"^model.*0.*v_proj": 20},
        },
        {"target_modules": r".*\.(v|up)_proj", "lora_dropout": 0.5},
        {"target_modules": "all-linear", "exclude_modules": ["q_proj", "layers.0.mlp.gate_proj"]},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"layers_to_transform": 0, "target_modules": ["v_proj", "model.layers.1.mlp.up_proj"]},
        {"dtype": "bfloat16", "init_lora_weights": "gaussian"},
        {"dtype": "float16", "init_lora_weights": "orthogonal", "r": 4},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
    ],
    ids=lambda config: "-".join(config),
)
def test_pefts_settings(tmp_path, base, config):
    assert_matches(base, base, save_with_peft(tmp_path, base, **config))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_fan_in_fan_out_changes_nothing_as_in_peft(tmp_path, base):
    assert_matches(base, base, write_adapter(tmp_path, base, fan_in_fan_out=True))


@pytest.mark.parametrize("isa", instruction_sets())
def test_each_instruction_set(base, adapters, monkeypatch, isa):
    monkeypatch.setenv("TAILRACE_ISA", isa)
    assert_matches(base, base, adapters["b"])


LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
FAMILY_TARGETS = {
    "qwen2": PROJECTIONS,
    "gemma3": PROJECTIONS,
    "phi3": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
    "mistral": PROJECTIONS,
    "qwen3": PROJECTIONS,
    "mixtral": PROJECTIONS[:4],
    "qwen3_moe": PROJECTIONS[:4],
    "gpt_oss": PROJECTIONS[:4],
    "deepseek_v3": LATENT,
    "glm_moe_dsa": LATENT,
    "qwen4_exp": ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "o_proj"],
}


@pytest.mark.parametrize(
    "family",
    [
        name if name in ("qwen2", "phi3") else pytest.param(name, marks=pytest.mark.slow)
        for name in FAMILY_TARGETS
    ],
)
def test_each_family(tmp_path, family):
    base = save_toy(tmp_path / "base", family)
    assert_matches(base, base, save_with_peft(tmp_path / "a", base, target_modules=FAMILY_TARGETS[family]))


@pytest.mark.slow
def test_an_adapter_of_the_language_model_alone_fits_a_checkpoint_with_a_vision_tower(tmp_path):
    base = save_toy_with_tower(tmp_path / "base", "qwen4_exp")
    adapter = save_with_peft(tmp_path / "a", base, target_modules=FAMILY_TARGETS["qwen4_exp"])
    assert all(module.startswith("model.layers.") for module in PeftAdapter(str(adapter)).tensors)
    assert_matches(base, base, adapter)


def test_a_gguf_base_with_its_interleaved_heads(tmp_path):
    source = save_source(tmp_path / "base", "llama")
    assert_matches(FILES / "llama.gguf", source, save_with_peft(tmp_path / "a", source))


def test_a_gguf_base_with_several_formats_in_one_product(tmp_path):
    from safetensors.numpy import save_file

    model, source = FILES / "q4_k_m.gguf", save_source(tmp_path / "base", TOY_OF_TYPE["q4_k_m"])
    save_file(weights_of(model), source / "model.safetensors", {"format": "pt"})
    ours, without = errors(
        model, source, save_with_peft(tmp_path / "a", source, target_modules=["v_proj", "k_proj"])
    )
    # What is left comes from rounding the activations to 8 bits.
    assert ours.mean() < without.mean() / 10


def test_a_base_quantized_at_load(base, adapters):
    ours, without = errors(base, base, adapters["a"], quantization="q8_0")
    assert ours.mean() < without.mean() / 10


def test_channels_that_gguf_reorders_are_refused(tmp_path):
    source = save_source(tmp_path / "base", "qwen4exp")
    adapter = write_adapter(tmp_path / "a", source, targets=["in_proj_z"], base_model_name_or_path=None)
    with pytest.raises(CheckpointError, match=r"in_proj_z', which this model lacks or cannot adapt"):
        LLM(FILES / "qwen4exp.gguf", skip_tokenizer_init=True, lora_config={"lora_dir": adapter})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "'use_dora' to True. DoRA"),
        ({"bias": "all"}, "'bias' to 'all'"),
        ({"modules_to_save": ["norm"]}, "'modules_to_save'"),
        ({"trainable_token_indices": [1]}, "'trainable_token_indices'"),
        ({"init_lora_weights": "pissa"}, "'init_lora_weights' to 'pissa'"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "'layer_replication'"),
        ({"alora_invocation_tokens": [5]}, "'alora_invocation_tokens'"),
        ({"target_modules": ["lm_head"]}, "lm_head.*not supported"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*not supported"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pefts_variants_are_refused_by_name(tmp_path, base, config, cause):
    with pytest.raises(CheckpointError, match=f"The adapter 'odd' cannot be used.*{cause}"):
        LLM(
            base,
            skip_tokenizer_init=True,
            modeling_v2="require",
            lora_config={"lora_dir": save_with_peft(tmp_path / "odd", base, **config)},
        )
