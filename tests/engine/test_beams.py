"""Beam search, against transformers' own."""

import pytest
import torch
import transformers

from tailrace import LLM, GuidedDecodingParams, InvalidRequestError, SamplingParams
from tests.support.speculation import outputs
from tests.support.toy import save_toy

PROMPT = list(range(3, 30))
OPTIONS = {"skip_tokenizer_init": True, "device": "cpu"}
# Enough that beams end at many lengths.
STOPS = [2, *range(100, 112)]


def beams(**settings):
    return SamplingParams(use_beam_search=True, **{"max_tokens": 14, "best_of": 4, "n": 3} | settings)


def beams_of_transformers(folder, prompt, params, stops=(2,)):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = model.generate(
        torch.tensor([prompt]),
        num_beams=params.best_of,
        num_return_sequences=params.n,
        max_new_tokens=params.max_tokens,
        min_new_tokens=params.min_tokens,
        length_penalty=1.0 if params.length_penalty is None else params.length_penalty,
        early_stopping=params.early_stopping or False,
        eos_token_id=list(stops),
        pad_token_id=stops[0],
    )[:, len(prompt) :].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in stops), None)] for row in rows]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    with LLM(folder := save_toy(tmp_path_factory.mktemp("beams")), max_beam_width=8, **OPTIONS) as llm:
        yield folder, llm


def test_every_rule_for_ending_matches_transformers(toy):
    folder, llm = toy
    seen = set()
    for settings in (
        *({"length_penalty": each} for each in (None, 0, -1, 2.5)),
        *({"length_penalty": 2.5, "early_stopping": each} for each in (True, "never")),
        {"min_tokens": 9, "length_penalty": 0},
        {"best_of": 8, "n": 8},
    ):
        params = beams(stop_token_ids=STOPS, max_tokens=40, **settings)
        ours = [each.token_ids for each in llm.generate(PROMPT, params).outputs]
        assert ours == beams_of_transformers(folder, PROMPT, params, STOPS), settings
        seen.add(str(ours))
    assert len(seen) >= 6


@pytest.mark.parametrize(
    ("family", "backend"),
    [("gpt_oss", "native"), ("glm_moe_dsa", "native"), ("qwen4_exp", "native"), ("llama", "autodeploy")],
)
def test_each_kind_of_cache_matches_transformers(tmp_path, family, backend):
    folder, prompt = save_toy(tmp_path, family), list(range(3, 60))
    with LLM(folder, backend=backend, **OPTIONS) as llm:
        ours = [each.token_ids for each in llm.generate(prompt, beams()).outputs]
    assert ours == beams_of_transformers(folder, prompt, beams())


def test_the_same_bits_with_one_slot_two_blocks_or_a_crowd(toy):
    folder, llm = toy
    params = [beams(logprobs=2), SamplingParams(max_tokens=30, logprobs=1), beams(best_of=7, logprobs=0)]
    expected = [each for one in params for each in outputs(llm, [PROMPT], one)]
    assert outputs(llm, [PROMPT] * 3, params) == expected
    for options in (
        {"max_batch_size": 1, "speculative_config": {"decoding_type": "NGram"}},
        {"kv_cache_config": {"max_tokens": 64}, "engine_process": True},
    ):
        with LLM(folder, **OPTIONS, **options) as other:
            assert outputs(other, [PROMPT] * 3, params) == expected


def test_a_beams_logprobs_are_those_of_its_text(toy):
    _, llm = toy
    *_, last = llm.generate(PROMPT, beams(logprobs=2, prompt_logprobs=2)).outputs
    (scored,) = llm.generate(PROMPT + last.token_ids, SamplingParams(max_tokens=0, prompt_logprobs=2)).outputs
    assert last.prompt_logprobs + last.logprobs == scored.prompt_logprobs


def test_an_aborted_search_frees_its_blocks(toy):
    _, llm = toy
    result = llm.generate_async(PROMPT, beams(max_tokens=2000, ignore_eos=True))
    llm.generate(PROMPT, SamplingParams(max_tokens=5))
    result.abort()
    assert [each.finish_reason for each in result.result().outputs] == ["cancelled"] * 3
    llm.generate(PROMPT, SamplingParams(max_tokens=2))
    assert llm._service.metrics.engine.blocks_in_use == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"best_of": 9}, r"max_beam_width \(8\)"),
        ({"best_of": 2}, "at least n"),
        ({"stop_token_ids": list(range(61))}, "64 together"),
        ({"early_stopping": "soon"}, "early_stopping"),
        ({"temperature": 0.5}, "'temperature' cannot be used"),
        ({"repetition_penalty": 1.2}, "'repetition_penalty' cannot be used"),
        ({"stop": "."}, "'stop' cannot be used"),
        ({"guided_decoding": GuidedDecodingParams(regex="a")}, "'guided_decoding' cannot be used"),
    ],
)
def test_what_a_search_cannot_honour_is_refused(toy, settings, message):
    with pytest.raises(InvalidRequestError, match=message):
        toy[1].generate(PROMPT, beams(**settings))


def test_the_mocker_gives_the_widest_search_all_its_beams(toy):
    with LLM(toy[0], backend="mocker", speedup_ratio=0, skip_tokenizer_init=True) as llm:
        result = llm.generate(PROMPT, beams(n=32, best_of=32, max_tokens=1))
    assert len({each.token_ids[0] for each in result.outputs}) == 32
