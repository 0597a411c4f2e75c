"""Adapters of `lora_config` on autodeploy, to which `auto` falls back for DoRA and `modules_to_save`."""

import pytest
import torch

from tailrace import LLM, CheckpointError, LoRARequest, SamplingParams
from tests.autodeploy.toys import save_toy as save_any_toy
from tests.lora.test_as_the_model import lora, trained
from tests.support.adapters import prompt, write_adapter
from tests.support.toy import save_toy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_each_matches_peft(llm, truths):
    """All in one batch, with one prompt, and twice, so that the second round meets the prefix cache."""
    requests = [name and LoRARequest(name, at) for at, name in enumerate(truths, 1)]
    for _ in range(2):
        params = SamplingParams(max_tokens=2, logprobs=5, ignore_eos=True)
        outputs = llm.generate([prompt(36)] * len(truths), params, lora_request=requests)
        for truth, output in zip(truths.values(), outputs, strict=True):
            (choice,) = output.outputs
            with torch.inference_mode():
                rows = truth(torch.tensor([prompt(36) + choice.token_ids])).logits[0, 35:37].log_softmax(-1)
            for row, entries in zip(rows, choice.logprobs, strict=True):
                assert max(abs(entry.logprob - row[token]) for token, entry in entries.items()) < 2e-4


def test_variants_share_a_batch_with_each_other_and_the_base(tmp_path):
    base = save_toy(tmp_path / "toy", "qwen2", tie_word_embeddings=True)
    settings = {
        "dora": lora(use_dora=True, bias="all"),
        "whole": lora(modules_to_save=["lm_head", "norm"]),
        "table": lora(modules_to_save=["embed_tokens"]),
        "head": lora(target_modules=["lm_head", "v_proj"]),
    }
    truths = {name: trained(tmp_path / name, base, config) for name, config in settings.items()}
    truths[None] = type(truths["dora"].get_base_model()).from_pretrained(base)
    with LLM(
        base, skip_tokenizer_init=True, lora_config={"lora_dir": [tmp_path / name for name in settings]}
    ) as llm:
        assert llm.args.backend == "autodeploy"
        assert_each_matches_peft(llm, truths)
        trained(tmp_path / "larger", base, lora(modules_to_save=["lm_head"]), more_tokens=2)
        write_adapter(tmp_path / "half", base, use_dora=True)
        for name, cause in ("larger", "If it adds tokens"), ("half", "use_dora"):
            with pytest.raises(CheckpointError, match=f"'{name}' cannot be used.*{cause}"):
                llm.generate([5], lora_request=LoRARequest(name, 9, tmp_path / name))


def test_a_model_with_no_native_target_and_transposed_matrices(tmp_path):
    save_any_toy("gpt2", base := tmp_path / "toy", n_layer=1)
    truth = trained(tmp_path / "a", base, lora(target_modules=["c_attn", "c_proj"], use_dora=True))
    with LLM(base, skip_tokenizer_init=True, lora_config={"lora_dir": tmp_path / "a"}) as llm:
        assert_each_matches_peft(llm, {"a": truth})
