import json
import math
import re
from collections import Counter

import jsonschema
import pytest

from tailrace import LLM, GuidedDecodingParams, SamplingParams

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 3},
        "age": {"type": "integer"},
        "pets": {"type": "array", "items": {"type": "string"}, "minItems": 2},
    },
    "required": ["name", "age", "pets"],
}


@pytest.fixture(scope="module")
def llm(weightless):
    with LLM(weightless, backend="mocker", speedup_ratio=0) as llm:
        yield llm


def outputs(llm, prompt="Hello", max_tokens=40, **settings):
    return llm.generate(prompt, SamplingParams(max_tokens=max_tokens, **settings)).outputs


def tokens(llm, prompt="Hello", **settings):
    return outputs(llm, prompt, **settings)[0].token_ids


def test_each_token_is_a_word_and_the_output_runs_to_its_limit(llm):
    (output,) = outputs(llm, max_tokens=1000, temperature=2)
    assert re.fullmatch(r"( [a-z]+){1000}", output.text)
    assert output.finish_reason == "length"


def test_the_prompt_always_matters_and_the_seed_and_choice_only_when_sampling(llm):
    assert tokens(llm, seed=1) == tokens(llm, seed=2) != tokens(llm, "Goodbye")
    first, second = (each.token_ids for each in outputs(llm, n=2, temperature=1, seed=1))
    assert second != first == tokens(llm, temperature=1, seed=1) != tokens(llm, temperature=1, seed=2)


@pytest.mark.parametrize("options", [{}, {"disable_overlap_scheduler": True}])
def test_load_chunking_and_preemption_change_nothing(llm, weightless, options):
    prompts = [f"Prompt {index}. " * 12 for index in range(12)]
    extras = [{}, {"frequency_penalty": 2}, {"guided_decoding": GuidedDecodingParams(json=SCHEMA)}] * 4
    params = [
        SamplingParams(max_tokens=100, temperature=1, seed=7, logprobs=2, prompt_logprobs=1, **extra)
        for extra in extras
    ]
    alone = [llm.generate(prompt, each) for prompt, each in zip(prompts, params, strict=True)]
    tight = {"max_num_tokens": 24, "max_batch_size": 8, "kv_cache_config": {"max_tokens": 384}}
    with LLM(weightless, backend="mocker", speedup_ratio=0, **tight, **options) as crowded:
        together = crowded.generate(prompts, params)
        assert crowded._service.metrics.engine.preemptions
    for one, other in zip(alone, together, strict=True):
        for field in "token_ids", "logprobs", "prompt_logprobs":
            assert getattr(one.outputs[0], field) == getattr(other.outputs[0], field)


@pytest.mark.parametrize(
    ("cut", "shares"),
    [
        ({}, [1 / 2, 1 / 4, 1 / 8]),
        ({"temperature": 0.5}, [3 / 4, 3 / 16, 3 / 64]),
        ({"top_k": 2}, [2 / 3, 1 / 3, 0]),
        ({"top_p": 0.8}, [4 / 7, 2 / 7, 1 / 7, 0]),
        ({"min_p": 0.4}, [2 / 3, 1 / 3, 0]),
    ],
)
def test_draws_follow_the_reported_distribution(llm, cut, shares):
    (output,) = outputs(llm, max_tokens=1000, seed=3, logprobs=0, **{"temperature": 1} | cut)
    scores = [step[token] for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    assert all(math.exp(each.logprob) == pytest.approx(2**-each.rank) for each in scores)
    ranks = Counter(each.rank for each in scores)
    assert [ranks[rank + 1] / 1000 for rank in range(len(shares))] == pytest.approx(shares, abs=0.04)


def test_bias_penalties_and_min_tokens_steer_it(llm):
    plain = tokens(llm)
    assert tokens(llm, logit_bias={plain[0]: -100})[0] != plain[0]
    assert tokens(llm, stop_token_ids=[plain[5]], min_tokens=10)[:6] not in (plain[:5], plain[:6])
    assert set(tokens(llm, logit_bias={500: 30})) == {500}
    assert 1 < tokens(llm, logit_bias={500: 30}, frequency_penalty=2).count(500) < 10
    (ended,) = outputs(llm, logit_bias={2: 100}, min_tokens=3)
    assert (ended.token_ids[:3], ended.finish_reason) == (plain[:3], "stop")


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("schema", [SCHEMA, {"type": "object"}])
def test_json_is_valid_and_ends(llm, schema, temperature):
    guided = GuidedDecodingParams(json=schema)
    params = SamplingParams(max_tokens=500, temperature=temperature, seed=0, guided_decoding=guided)
    for result in llm.generate([f"Case {index}" for index in range(20)], params):
        assert result.outputs[0].finish_reason == "stop"
        jsonschema.validate(json.loads(result.outputs[0].text), schema)


def test_a_regex_is_followed(llm):
    (output,) = outputs(llm, guided_decoding=GuidedDecodingParams(regex=r"\d{3}-[a-z]{2,9}é"), max_tokens=50)
    assert re.fullmatch(r"\d{3}-[a-z]{2,9}é", output.text)
