"""Toys with the published head sizes. At these the CPU updates a recurrent state in its block, not a copy."""

import pytest
import torch
import transformers

from tailrace import LLM, SamplingParams
from tests.disaggregated.handing import check_handover
from tests.models.test_parity import largest_error
from tests.support.ranks import prompt
from tests.support.speculation import outputs
from tests.support.toy import save_toy

SIZES = {
    "gemma4": {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8},
    "qwen3_5": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
OPTIONS = {"skip_tokenizer_init": True, "device": "cpu"}


@pytest.fixture(scope="module", params=SIZES)
def folder(request, tmp_path_factory):
    return save_toy(tmp_path_factory.mktemp(request.param), request.param, **SIZES[request.param])


def test_it_answers_as_transformers_does(folder):
    assert largest_error(folder) < 1e-3


def test_the_same_bits_after_a_handover(folder):
    check_handover(folder, [2, 64, 97], 8)


def test_the_same_bits_with_draft_tokens_and_cached_prefixes(folder, free_rows):
    prompts = [prompt(20) * 4, prompt(3) * 9, prompt(64), [*prompt(64), 5]]
    params = SamplingParams(max_tokens=40, logprobs=2, ignore_eos=True)
    plain = {"speculative_config": None, "kv_cache_config": {"enable_block_reuse": False}}
    with LLM(folder, **plain, **OPTIONS) as llm:
        expected = outputs(llm, prompts, params)
    with LLM(folder, speculative_config={"decoding_type": "NGram"}, max_num_tokens=29, **OPTIONS) as llm:
        assert outputs(llm, prompts * 2, params) == expected * 2


def test_beams_are_those_of_transformers(folder):
    ids = prompt(58)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([ids]), max_new_tokens=12, num_beams=3, num_return_sequences=3, do_sample=False
    )
    with LLM(folder, max_beam_width=3, **OPTIONS) as llm:
        ours = llm.generate(ids, SamplingParams(max_tokens=12, use_beam_search=True, n=3)).outputs
    assert [each.token_ids for each in ours] == theirs[:, len(ids) :].tolist()
