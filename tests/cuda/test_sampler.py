import numpy as np
import pytest
import torch

from tailrace.backends.cuda.sampler import Sampler, _mix
from tailrace.backends.interface import NO_TOKEN, NewSequence, Sampling
from tailrace.ops.cuda import StepMetadata
from tailrace.ops.cuda.device import run_all
from tests.cuda.harness import DEVICE, ON_CARD
from tests.support.truth import transformers_probabilities

DRAWS = 200 if ON_CARD else 5
SIZE = 128256 if ON_CARD else 4300


def sample(logits, *, prompt=(0,), output=(), count=1, allowed=None, position=None, **settings):
    """`count` choices of one request. Returns their tokens, and the first one's [ranked] and [logprobs]."""
    tokens, slots = [*prompt, *output], np.arange(count, dtype=np.int32)
    tables = StepMetadata(DEVICE, count, len(tokens) + 1, count, count, 1)
    tables.history[:, :-1] = torch.tensor(tokens)
    tables.write(
        np.full(count, (position or len(tokens)) - 1, np.int32), slots, slots, np.ones(count, np.int32)
    )
    sampler = Sampler(DEVICE, tables, DEVICE.upload(np.tile(np.float32(logits), (count, 1))))
    sampler._keys.fill_(-7)
    sampler.admit(
        [NewSequence(slot, tokens, len(prompt), Sampling(choice=slot, **settings)) for slot in range(count)]
    )
    for slot in range(count if allowed is not None else 0):
        bits = np.isin(np.arange(-(-len(logits) // 32) * 32), allowed)
        sampler.restrict(slot, np.packbits(bits, bitorder="little").view(np.int32))
    run_all(sampler.launches(0, count, scores="logprobs" in settings or "prompt_logprobs" in settings))
    drawn = sampler.tokens[:count].tolist()
    if position is None and NO_TOKEN not in drawn:
        assert tables.history[:count, -1].tolist() == drawn
    return drawn, sampler.ranked[0].tolist(), sampler.logprobs[0].tolist()


def test_each_guessed_row_has_its_own_mask():
    tables, rows = StepMetadata(DEVICE, 1, 9, 3, 3, 1), np.arange(3, dtype=np.int32)
    tables.write(rows + 4, rows * 0, rows, np.int32([3]))
    sampler = Sampler(DEVICE, tables, DEVICE.upload(np.zeros((3, 40), np.float32)))
    sampler.admit([NewSequence(0, [0] * 5, 5, Sampling())])
    sampler.restrict(0, np.int32([[1 << 7, 0], [0, 1 << 2], [1 << 3, 0]]).ravel(), first_position=5)
    run_all(sampler.launches(0, 3, scores=False))
    assert sampler.tokens[:3].tolist() == [7, 34, 3]


def assert_drawn_from(tokens, probabilities, order, position, seed=0):
    """Each token's share of the distribution, laid out in `order`, must hold that choice's draw."""
    ends = np.empty(len(order))
    ends[order] = probabilities[order].cumsum()
    for choice, token in enumerate(tokens):
        draw = _mix(_mix(_mix(seed) ^ choice) ^ position) / 2**64
        assert probabilities[token] > 0
        assert ends[token] - probabilities[token] - 1e-5 < draw < ends[token] + 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 3.0},
        {"temperature": 1.3, "top_k": 7},
        {"temperature": 3.0, "top_k": 200},
        {"temperature": 3.0, "top_k": 600},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 5.0, "top_p": 0.7},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.7, "min_p": 0.4},
        {"temperature": 1.0, "top_k": 12, "repetition_penalty": 1.4},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(normal, settings):
    logits, seed = normal(SIZE) * 2, 2**64 - 3
    prompt = np.argsort(-logits)[[0, 0, 2, 300]].tolist()
    probabilities = transformers_probabilities(logits, prompt, settings)
    order = np.arange(SIZE) if len(settings) == 1 else np.argsort(-probabilities, kind="stable")
    tokens = sample(logits, prompt=prompt, count=DRAWS, seed=seed, **settings)[0]
    assert_drawn_from(tokens, probabilities, order, len(prompt), seed)


def test_presence_and_frequency_count_the_output_only():
    settings = {
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
        "prompt": [0] * 4100,
        "output": [1, 2, 2, 2],
    }
    for margin, winner in (0.01, 0), (-0.01, 3):
        assert sample([margin, 0, 0, 0], **settings)[0] == [winner]
    for token, penalty in (1, 0.75), (2, 1.25):
        for margin, winner in (0.01, token), (-0.01, 0):
            assert sample([0] * 4, logit_bias={token: penalty + margin}, **settings)[0] == [winner]


@pytest.mark.parametrize("size", [1, 3, 65, SIZE])
def test_scores_are_of_the_raw_distribution(normal, size):
    logits = normal(size) * 5
    expected, order = torch.from_numpy(logits).double().log_softmax(0).numpy(), np.argsort(-logits).tolist()
    (token,), ranked, logprobs = sample(logits, logprobs=20, temperature=0.3, logit_bias={size - 1: 100})
    count = 1 + min(size, 20)
    assert token == size - 1
    assert ranked[:count] == [order.index(token) + 1, *order[:20]]
    np.testing.assert_allclose(logprobs[:count], expected[[token, *order[:20]]], atol=5e-6)


def test_a_prompt_token_is_scored_and_not_drawn():
    tokens, ranked, logprobs = sample(
        np.log([0.5, 0.2, 0.3]), prompt=[0, 1, 2], position=1, prompt_logprobs=1
    )
    assert (tokens, ranked[:2]) == ([1], [3, 0])
    np.testing.assert_allclose(logprobs[:2], np.log([0.2, 0.5]), atol=1e-6)


def test_ties_go_to_the_lowest_id():
    logits = np.full(SIZE, -0.0)
    logits[[1, 130, 131, 4096, SIZE - 1]] = 0, 1, 1, 1, 1
    tokens, ranked, _ = sample(logits, logprobs=6)
    assert (tokens, ranked[1:7]) == ([130], [130, 131, 4096, SIZE - 1, 0, 1])
    kept = np.isin(np.arange(SIZE), [130, 131, 4096]) / 3
    assert_drawn_from(sample(logits, count=DRAWS, temperature=1, top_k=3)[0], kept, np.arange(SIZE), 1)


@pytest.mark.parametrize("settings", [{"temperature": 1e-5}, {"top_p": 1e-30}, {"min_p": 1}], ids=str)
def test_extremes_act_as_greedy(settings):
    assert set(sample([1, 80, 79.5, -80], count=DRAWS, **{"temperature": 1} | settings)[0]) == {1}


def test_stop_tokens_wait_for_min_tokens():
    settings = {"min_tokens": 2, "stop_token_ids": frozenset({1, 2}), "logit_bias": {1: 100}}
    assert sample([0, 9, 8, 1], output=[0], **settings)[0] == [3]
    assert set(sample([0, 9, 8, 1], output=[0], count=9, temperature=1e300, **settings)[0]) == {0, 3}
    assert sample([0, 9, 8, 1], output=[0, 0], **settings)[0] == [1]


def test_a_bias_of_minus_infinity_bans_a_token():
    settings = {"logit_bias": {0: -np.inf, 1: -np.inf}, "repetition_penalty": 0.001}
    assert sample([90, 80, 0, 1], **settings)[0] == [3]
    for cut in {}, {"top_p": 0.99}, {"top_k": 3}:
        assert set(sample([90, 80, 0, 1], count=DRAWS, temperature=1000, **cut, **settings)[0]) <= {2, 3}


def test_a_mask_rules_tokens_out_whatever_their_bias(normal):
    logits, allowed = normal(SIZE), [31, 32, SIZE - 1]
    assert sample(logits, allowed=allowed, logit_bias={0: 100})[0] == [max(allowed, key=logits.__getitem__)]
    assert set(sample(logits, allowed=allowed, count=DRAWS, temperature=9, top_k=50)[0]) <= set(allowed)
    assert sample(logits, allowed=[], temperature=1)[0] == [NO_TOKEN]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, SIZE - 1])
def test_logits_that_are_not_finite_give_no_token(bad, place):
    logits = np.zeros(SIZE)
    logits[place] = bad
    assert sample(logits, temperature=1, logprobs=1)[0] == [NO_TOKEN]
