"""Adapters, options and requests that cannot be honoured."""

import numpy as np
import pytest

from tailrace import LLM, CheckpointError, ConfigError, InvalidRequestError, LoRARequest
from tailrace.checkpoint.lora import is_same_model
from tests.support.adapters import write_adapter
from tests.support.models import EMBEDDER
from tests.support.toy import save_toy

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def llm(base, adapters):
    with LLM(
        base, skip_tokenizer_init=True, lora_config={"lora_dir": [adapters["a"]], "max_lora_rank": 8}
    ) as llm:
        yield llm


def refuses(llm, folder, cause):
    with pytest.raises(CheckpointError, match=f"The adapter 'bad' cannot be used.*{cause}"):
        llm.generate([5], lora_request=LoRARequest("bad", 9, folder))


def setting(name, value):
    return {"edit": lambda tensors: tensors.update({name: value})}


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"base_model_name_or_path": "org/other"}, "trained on 'org/other'.*check_base_model"),
        ({"rank": 9}, r"is 9, over lora_config.max_lora_rank \(8\)"),
        ({"r": 3}, r"has shape \[4, 100\], but this model and rank 3 call for \[3, 100\]"),
        ({"r": 0}, "'r' cannot be 0"),
        ({"lora_alpha": "8"}, "'lora_alpha' cannot be '8'"),
        ({"lora_alpha": float("nan")}, "'lora_alpha' cannot be nan"),
        ({"peft_type": "IA3"}, "'peft_type' to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "'task_type' to 'SEQ_CLS'"),
        ({"lora_bias": True}, "'lora_bias'"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "'target_parameters'.*experts"),
        ({"use_next_years_variant": True}, "'use_next_years_variant'"),
        ({"rank_pattern": {"(": 2}}, "'rank_pattern' is no regular expression"),
        ({"layers_to_transform": [1]}, r"tensors for 'model.layers.0.*leaves out"),
        (
            {"targets": ["q_proj"], "target_modules": ["q_proj", "v_proj"]},
            "include '.*v_proj', but it has no tensors",
        ),
        ({"targets": []}, "holds no tensors"),
        ({"edit": lambda tensors: tensors.pop(f"{QUERY}.lora_B.weight")}, "lacks lora_B for '.*q_proj'"),
        (setting(f"{QUERY}.lora_magnitude_vector", np.ones(72, "f4")), "lora_magnitude_vector"),
        (setting(f"{QUERY}.lora_A.weight", np.ones((4, 72), "i1")), "is I8"),
        (
            setting(f"{QUERY}.lora_A.weight", np.full((4, 72), np.inf, "f4")),
            "q_proj' hold values that are not finite",
        ),
    ],
)
def test_a_bad_adapter(llm, tmp_path, base, how, cause):
    refuses(llm, write_adapter(tmp_path, base, **how), cause)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"intermediate_size": 96}, r"has shape \[4, 96\]"),
        ({"num_hidden_layers": 3}, "layers.2.mlp.down_proj', which this model lacks"),
        ({"num_hidden_layers": 1}, "fewer layers"),
    ],
)
def test_an_adapter_of_another_model_with_the_same_name(llm, tmp_path, config, cause):
    refuses(llm, write_adapter(tmp_path / "a", save_toy(tmp_path / "toy", **config)), cause)


def test_a_pattern_that_would_take_hours(llm, tmp_path, base, monkeypatch):
    monkeypatch.setattr("tailrace.checkpoint.lora._PATTERN_SECONDS", 0.1)
    folder = write_adapter(tmp_path, base, rank_pattern={r"(.|.|.|\w)*\1\1\1\d\d\d": 2})
    refuses(llm, folder, "'rank_pattern' takes over 0.1 s")


def test_missing_and_damaged_files(llm, tmp_path, base):
    refuses(llm, tmp_path / "nowhere", "There is no folder")
    refuses(llm, base, "has no adapter_config.json")
    folder = write_adapter(tmp_path, base)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    refuses(llm, folder, "adapter_model.bin is damaged")


def test_routed_experts(tmp_path):
    base = save_toy(tmp_path / "toy", "qwen3_moe")
    with LLM(base, skip_tokenizer_init=True, lora_config={}) as llm:
        refuses(llm, write_adapter(tmp_path / "a", base), "routed experts are not supported")


def test_lora_target_modules_limit_what_an_adapter_changes(base, adapters):
    config = {"lora_dir": adapters["b"], "lora_target_modules": ["attn_k", "mlp_gate"]}
    with LLM(base, skip_tokenizer_init=True, lora_config=config) as llm:
        refuses(llm, adapters["a"], "down_proj', which lora_config.lora_target_modules omits")


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", True),
        ("bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M", True),
        ("/models/Llama-3.1-8B-Instruct.Q4_K_M-00001-of-00002.gguf", True),
        ("/cache/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f", True),
        ("someone/Llama-3.1-8B-Instruct-Q4_K_M-GGUF", True),
        ("/models/llama-3.1-8b-instruct-q8_0", True),
        ("C:\\models\\llama-3.1-8b-instruct\\", True),
        ("meta-llama/Llama-3.1-8B", False),
        ("meta-llama/Meta-Llama-3-8B-Instruct", False),
    ],
)
def test_names_of_the_base(other, is_same):
    assert is_same_model("meta-llama/Llama-3.1-8B-Instruct", other) is is_same


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "mocker"}, "mocker cannot honour the option 'lora_config'"),
        ({"lora_config": {"lora_target_modules": ["moe_gate"]}}, "'moe_gate'; supported: attn_q"),
        ({"lora_config": {"lora_dir": ["x/a", "y/a/"]}}, "two adapters are called 'a'"),
        ({"lora_config": {"lora_dir": {"a\n": "x"}}}, "printable"),
        ({"lora_config": {"lora_dir": ["/a", "/b"], "max_cpu_loras": 1}}, "max_cpu_loras is 1"),
        ({"lora_config": {"lora_ckpt_source": "nemo"}}, "lora_ckpt_source"),
    ],
)
def test_options(base, options, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(base, skip_tokenizer_init=True, **{"lora_config": {}} | options)


def test_an_encoder():
    with pytest.raises(ConfigError, match="not for an encoder"):
        LLM(EMBEDDER, lora_config={})


def test_requests(llm, base, adapters):
    llm.generate([5], lora_request=LoRARequest("c", 3, adapters["c"]))
    for lora, cause in [
        (LoRARequest("a", 1, adapters["c"]), "'a' was loaded from"),
        (LoRARequest("d", 3, adapters["c"]), "lora_int_id 3 already stands for 'c'"),
        (LoRARequest("d", 4), "No adapter named 'd'"),
        ([None, None], "1 prompts but 2 items in lora_request"),
        ("a", "must be a LoRARequest"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            llm.generate([5], lora_request=lora)
    with pytest.raises(InvalidRequestError, match="lora_ckpt_source"):
        LoRARequest("a", 1, lora_ckpt_source="nemo")
    with (
        LLM(base, skip_tokenizer_init=True) as plain,
        pytest.raises(InvalidRequestError, match="needs the option lora_config"),
    ):
        plain.generate([5], lora_request=LoRARequest("a", 1, adapters["a"]))
