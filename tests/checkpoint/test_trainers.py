"""What trainers save, and transformers loads, is served with no option."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tailrace import LLM, CheckpointError
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.service.preflight import explain
from tests.support.adapters import prompt
from tests.support.toy import save_toy
from tests.support.truth import scored, transformers_logprobs


def served_by(folder):
    """The backend, once its logprobs have been compared with transformers'."""
    with LLM(folder, skip_tokenizer_init=True) as llm:
        ids, (rows, tokens, logprobs) = scored(llm, prompt(20), new_tokens=4)
        assert abs(logprobs - transformers_logprobs(folder, ids)[rows, tokens]).max() < 2e-4
        return llm.args.backend


def state_of(folder):
    state = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    (folder / "model.safetensors").unlink()
    return state


def test_a_pickle_with_a_tied_head_and_a_value_head(tmp_path):
    state = state_of(save_toy(tmp_path, "qwen3", tie_word_embeddings=True))
    extras = {"v_head.summary.weight": torch.ones(1, 8), "model.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(state | extras, tmp_path / "pytorch_model.bin")
    assert Checkpoint.open(str(tmp_path)).tensors().keys() == state.keys() - {"lm_head.weight"}
    assert served_by(tmp_path) == "native"


def test_pickled_shards(tmp_path):
    state = state_of(save_toy(tmp_path))
    shard_of = {name: f"pytorch_model-0000{at % 2 + 1}-of-00002.bin" for at, name in enumerate(state)}
    for shard in set(shard_of.values()):
        torch.save({name: state[name] for name in state if shard_of[name] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": shard_of})
    )
    assert served_by(tmp_path) == "native"


def test_experts_that_are_stacked_as_in_memory_fall_back(tmp_path):
    save_file(state_of(save_toy(tmp_path, "mixtral")), tmp_path / "model.safetensors")
    assert served_by(tmp_path) == "autodeploy"
    lines = explain(LlmArgs(model=str(tmp_path), skip_tokenizer_init=True))
    assert lines["Served by"] == "autodeploy" and "lacks the tensor" in lines["Because"]
    with pytest.raises(CheckpointError, match="lacks the tensor"):
        LLM(tmp_path, skip_tokenizer_init=True, modeling_v2="require")


def test_names_without_the_prefix_fall_back_but_a_lost_tensor_is_refused(tmp_path):
    source = save_toy(tmp_path / "source", tie_word_embeddings=True)
    folder = shutil.copytree(source, tmp_path / "model")
    state = {
        name.removeprefix("model."): each for name, each in load_file(source / "model.safetensors").items()
    }
    save_file(state, folder / "model.safetensors")
    assert served_by(folder) == "autodeploy"
    del state["norm.weight"]
    save_file(state, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"Nor can the autodeploy.*lacks the tensors model\.norm"):
        served_by(folder)
