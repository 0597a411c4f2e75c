"""A PEFT adapter in the model's own folder is part of the model, as in transformers."""

import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer

from tailrace import LLM, CheckpointError, ConfigError, LoraConfig
from tailrace.checkpoint import Checkpoint
from tests.encoders.test_checkpoints import TEXTS
from tests.encoders.test_checkpoints import save as save_encoder
from tests.support.adapters import prompt, save_with_peft, write_adapter
from tests.support.toy import save_toy
from tests.support.truth import scored, transformers_logprobs


@pytest.fixture
def folder(base, tmp_path):
    return shutil.copytree(base, tmp_path / "model")


def error_of(folder, **options):
    """The largest difference from transformers, in logprob."""
    with LLM(folder, skip_tokenizer_init=True, **options) as llm:
        ids, (rows, tokens, logprobs) = scored(llm, prompt(20), new_tokens=4)
    return np.abs(logprobs - transformers_logprobs(folder, ids)[rows, tokens]).max()


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "autodeploy"}, pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow)],
    ids=str,
)
def test_it_is_applied(base, folder, options):
    save_with_peft(folder, base, rank_pattern={"v_proj": 3}, use_rslora=True)
    ids = prompt(20)
    assert np.abs(transformers_logprobs(folder, ids) - transformers_logprobs(base, ids)).max() > 1
    assert error_of(folder, **options) < 2e-4


def test_bfloat16_does_not_round_the_update_away(tmp_path):
    save_toy(tmp_path, dtype="bfloat16")
    name = "model.layers.0.mlp.up_proj.weight"
    bare = Checkpoint.open(str(tmp_path)).tensors()[name].read()
    write_adapter(tmp_path, tmp_path, targets=["up_proj", "k_proj"])
    assert error_of(tmp_path, dtype="float32") < 2e-4
    merged = Checkpoint.open(str(tmp_path)).tensors()[name]
    assert np.abs(merged.read() - bare).max() > 0.01
    np.testing.assert_allclose(merged.expanded("float16"), merged.read(), rtol=2**-11, atol=2**-24)
    np.testing.assert_allclose(merged.rows(3, 9).read(), merged.read()[3:9], atol=1e-7)


def test_the_sum_is_what_gets_quantized(tmp_path):
    beside = save_toy(tmp_path / "beside", hidden_size=96, intermediate_size=96, head_dim=16)
    plain = shutil.copytree(beside, tmp_path / "plain")
    write_adapter(beside, beside)
    tensors = Checkpoint.open(str(beside)).tensors()
    save_file({name: each.read() for name, each in tensors.items()}, plain / "model.safetensors")
    results = []
    for each in beside, plain:
        with LLM(each, skip_tokenizer_init=True, quantization="q8_0") as llm:
            results.append(scored(llm, prompt(20))[1][2])
    assert np.array_equal(*results)


def test_an_encoders_adapter_is_applied(tmp_path):
    save_encoder(tmp_path)
    bare = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="FEATURE_EXTRACTION", target_modules=["value"], init_lora_weights=False
    )
    peft.get_peft_model(transformers.AutoModel.from_pretrained(tmp_path), config).save_pretrained(tmp_path)
    truth = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    assert np.abs(truth - bare).max() > 0.01
    with LLM(tmp_path) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS), truth, atol=3e-5)


def test_autodeploy_skips_neither_the_adapter_nor_a_missing_tensor(base, folder, monkeypatch):
    write_adapter(folder, base)
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"lacks the tensors model\.norm\.weight"):
        LLM(folder, skip_tokenizer_init=True, backend="autodeploy")
    monkeypatch.setattr(transformers.utils, "is_peft_available", lambda: False)
    with pytest.raises(CheckpointError, match="pip install peft"):
        LLM(folder, skip_tokenizer_init=True, backend="autodeploy")


def test_it_is_never_applied_twice(base, folder):
    write_adapter(folder, base)
    with pytest.raises(ConfigError, match="always applied"):
        LLM(folder, skip_tokenizer_init=True, lora_config=LoraConfig(lora_dir=str(folder)))


def test_its_files_count_among_the_weights_and_must_be_there(base, folder):
    write_adapter(folder, base)
    names = [path.name for path in Checkpoint.open(str(folder)).weight_files()]
    assert names == ["model.safetensors", "adapter_config.json", "adapter_model.safetensors"]
    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"but no adapter_model\.safetensors"):
        LLM(folder, skip_tokenizer_init=True)
