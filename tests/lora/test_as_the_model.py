"""An adapter is served as the model, in place of its base, whatever variant PEFT saved."""

import shutil

import peft
import pytest
import torch
import transformers

from tailrace import LLM, CheckpointError
from tailrace.checkpoint import Checkpoint
from tests.support.adapters import PROJECTIONS, prompt, write_adapter
from tests.support.toy import save_toy
from tests.support.truth import scored

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_toy(tmp_path_factory.mktemp("tied"), "qwen2", tie_word_embeddings=True)


def lora(**settings):
    return peft.LoraConfig(**{"r": 5, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"} | settings)


def trained(folder, base, config, more_tokens=0, **saving):
    """Moves all that would be trained, and saves it. Returns the model as it is in memory."""
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if more_tokens:
        model.resize_token_embeddings(model.config.vocab_size + more_tokens, mean_resizing=False)
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    return model


def served_by(folder, truth, **options):
    """The backend, once its logprobs have been compared with PEFT's."""
    with LLM(folder, skip_tokenizer_init=True, **options) as llm:
        ids = [*prompt(20), truth.config.vocab_size - 1, 1]
        ids, (rows, tokens, logprobs) = scored(llm, ids, new_tokens=4)
        with torch.inference_mode():
            expected = truth(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
        assert abs(logprobs - expected[rows, tokens]).max() < 2e-4
        return llm.args.backend


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        ({"use_dora": True, "use_rslora": True, "bias": "all"}, "native"),
        ({"modules_to_save": ["lm_head", "norm"]}, "native"),
        ({"modules_to_save": ["embed_tokens"]}, "native"),
        ({"modules_to_save": ["embed_tokens", "lm_head"], "use_dora": True}, "native"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "native"),
        ({"target_modules": ["lm_head"]}, "native"),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, "autodeploy"),
        ({"trainable_token_indices": [1, 5], "use_dora": True}, "autodeploy"),
        ({"init_lora_weights": "pissa"}, "autodeploy"),
    ],
    ids=str,
)
def test_variants_of_lora(tmp_path, tied, settings, backend):
    assert served_by(tmp_path, trained(tmp_path, tied, lora(**settings))) == backend


def test_another_method(tmp_path, tied):
    assert served_by(tmp_path, trained(tmp_path, tied, peft.IA3Config(task_type="CAUSAL_LM"))) == "autodeploy"


@pytest.mark.parametrize("backend", ["native", "autodeploy"])
def test_added_tokens_in_a_pickle(tmp_path, tied, backend):
    truth = trained(tmp_path, tied, lora(), more_tokens=3, safe_serialization=False)
    assert (tmp_path / "adapter_model.bin").exists()
    assert served_by(tmp_path, truth, backend=backend) == backend


@pytest.mark.parametrize("backend", ["native", "autodeploy"])
@pytest.mark.parametrize("saved", [["embed_tokens"], ["embed_tokens", "lm_head"]], ids=str)
def test_added_tokens_that_were_trained(tmp_path, tied, saved, backend):
    truth = trained(tmp_path, tied, lora(modules_to_save=saved), more_tokens=3)
    assert served_by(tmp_path, truth, backend=backend) == backend


def test_a_learnt_prompt_is_refused(tmp_path, tied):
    trained(tmp_path, tied, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(CheckpointError, match="sets num_virtual_tokens"):
        LLM(tmp_path, skip_tokenizer_init=True)


def test_its_own_tokenizer_wins(tmp_path, base):
    write_adapter(tmp_path, base)
    shutil.copy(base / "config.json", tmp_path)  # Some trainers save it, with no weights.
    assert Checkpoint.open(str(tmp_path)).tokenizer_origin == base
    (tmp_path / "tokenizer.json").touch()
    assert Checkpoint.open(str(tmp_path)).tokenizer_origin == tmp_path


@pytest.mark.parametrize(
    ("name", "cause"), [(None, "names none"), ("/no/where", "no folder"), (".", "whole")]
)
def test_its_base_must_be_there(tmp_path, base, monkeypatch, name, cause):
    monkeypatch.chdir(write_adapter(tmp_path, base, base_model_name_or_path=name))
    with pytest.raises(CheckpointError, match=f"whose base is needed.*{cause}"):
        Checkpoint.open(str(tmp_path))
