"""When autodeploy is chosen, and what it will not do."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace import LLM, CheckpointError, ConfigError
from tailrace.backends import devices as fallback
from tailrace.models import NoTarget
from tests.autodeploy.sweep import TOLERANCE, largest_error, serve
from tests.autodeploy.toys import save_toy
from tests.support.server import ROOT
from tests.support.toy import edit_config

OWN_CODE = """
from pathlib import Path
import transformers

Path({marker!r}).touch()

class OwnConfig(transformers.GPT2Config):
    model_type = "own"

class OwnForCausalLM(transformers.GPT2LMHeadModel):
    config_class = OwnConfig
"""


@pytest.fixture
def unclaimed(tmp_path):
    save_toy("llama", tmp_path, hidden_act="gelu")
    return tmp_path


def test_modeling_v2(unclaimed, caplog):
    with LLM(unclaimed, skip_tokenizer_init=True) as llm:
        assert llm.args.backend == "autodeploy"
    assert (
        caplog.text.count("Falling back to the autodeploy backend. config.json sets hidden_act to 'gelu'")
        == 1
    )
    with pytest.raises(NoTarget, match="hidden_act"):
        LLM(unclaimed, modeling_v2="require")
    with pytest.raises(ConfigError, match="cannot be autodeploy"):
        LLM(unclaimed, modeling_v2="require", backend="autodeploy")
    with LLM(edit_config(unclaimed, hidden_act="silu"), skip_tokenizer_init=True) as llm:
        assert llm.args.backend == "native"


def test_without_the_extra_the_error_has_the_command(unclaimed, monkeypatch):
    monkeypatch.setattr(fallback, "find_spec", lambda name: None)
    with pytest.raises(NoTarget, match=r"hidden_act.*pip install 'tailrace\[autodeploy\]'"):
        LLM(unclaimed)
    with pytest.raises(ConfigError, match=r"pip install 'tailrace\[autodeploy\]'"):
        LLM(unclaimed, backend="autodeploy")


def test_a_native_model_imports_none_of_it(tmp_path):
    save_toy("llama", tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"task_id": 0, "input_ids": [5, 6, 7], "output_tokens": 4}\n')
    flags = ["--dataset", tmp_path / "rows.jsonl", "--skip_tokenizer_init", "--device", "cpu"]
    command = [sys.executable, "-v", "-m", "tailrace", "bench", "--model", tmp_path, "throughput", *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0 and "import 'tailrace.backends.cpu'" in result.stderr
    for name in "torch", "transformers", "PIL", "tailrace.backends.autodeploy":
        assert f"import '{name}'" not in result.stderr


def test_a_checkpoints_own_code_runs_only_with_permission(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, marker = tmp_path / "toy", tmp_path / "ran"
    truth = save_toy("gpt2", folder)
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(folder, model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    for options in {}, {"skip_tokenizer_init": True}:
        with pytest.raises(CheckpointError, match="trust_remote_code"):
            LLM(folder, **options)
    assert not marker.exists()
    with serve(folder, trust_remote_code=True) as llm:
        assert marker.exists() and largest_error(llm, truth) < TOLERANCE


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_weights_load_but_run_no_code(tmp_path):
    truth = save_toy("gpt2", tmp_path)
    torch.save(truth.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with serve(tmp_path) as llm:
        assert largest_error(llm, truth) < TOLERANCE
    torch.save({**truth.state_dict(), "trap": Trap(str(tmp_path / "ran"))}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="code is never run"):
        serve(tmp_path, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layer": 5}, "lacks the tensors transformer.h.4"),
        ({"n_embd": 32}, "cannot load"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "does not generate text"),
        ({"is_encoder_decoder": True}, "Only decoders"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, changes, message):
    save_toy("gpt2", tmp_path)
    with pytest.raises(CheckpointError, match=message):
        serve(edit_config(tmp_path, **changes))


def test_other_refusals(tmp_path):
    save_toy("bert", tmp_path, is_decoder=False)
    with pytest.raises(CheckpointError, match="may not be a causal model"):
        serve(tmp_path)
    save_toy("llama", tmp_path)
    with pytest.raises(CheckpointError, match="its logits are NaN"):
        serve(edit_config(tmp_path, rope_parameters={"rope_type": "linear", "factor": 0.0}))
    save_toy("gpt2", tmp_path)
    with pytest.raises(CheckpointError, match="no tokenizer files"):
        LLM(tmp_path)
    save_toy("mamba", tmp_path)
    with pytest.raises(ConfigError, match="keeps its own cache"):
        serve(tmp_path, kv_cache_config={"dtype": "int8"})
    with pytest.raises(ConfigError, match="GGUF"):
        serve(ROOT / "tests/gguf/files/q8_0.gguf")


def test_long_rope_ends_where_its_angles_would_change(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 128, **factors}
    save_toy("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=128)
    assert json.loads((tmp_path / "config.json").read_text())["max_position_embeddings"] == 256
    with serve(tmp_path) as llm:
        assert llm._service.info.max_seq_len == 128


@pytest.mark.parametrize(("model_type", "part"), [("gpt_neox", "dense"), ("qwen2_moe", "experts")])
def test_weights_are_never_used_without_their_scales(model_type, part, tmp_path):
    save_toy(model_type, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name, each in tensors.items() if part in name and each.ndim == 2]:
        tensors[f"{name}_scale"] = scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"quantized in a way|cannot load"):
        serve(tmp_path)
