import numpy as np
import pytest
import torch

from tailrace.backends.cpu.sampler import Sampler
from tailrace.backends.interface import NO_TOKEN, NewSequence, Sampling
from tailrace.ops.cpu import CpuDevice
from tests.support.truth import transformers_probabilities

DRAWS = 6000


def sample(device, logits, *, prompt=(0,), output=(), count=1, **settings):
    """`count` choices of one request, at the position after `output`."""
    tokens = [*prompt, *output]
    history = np.zeros((count, len(tokens) + 1), np.int32)
    history[:, :-1] = tokens
    sampler = Sampler(device, history, len(logits))
    for slot in range(count):
        sampler.admit(NewSequence(slot, tokens, len(prompt), Sampling(choice=slot, **settings)))
    rows = np.broadcast_to(np.float32(logits), (count, len(logits)))
    return sampler.sample(rows, np.arange(count, dtype=np.int32), np.full(count, len(tokens), np.int32))


def assert_drawn_from(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    assert np.all(np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2)
    assert np.abs(np.cumsum((counts - expected)[np.argsort(probabilities)])).max() < 2 * len(tokens) ** 0.5


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 1.3, "top_k": 7},
        {"temperature": 1.0, "top_k": 9999999},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 5.0, "top_p": 0.7},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.7, "min_p": 0.1},
        {"temperature": 2.0, "top_p": 0.9, "min_p": 0.15},
        {"temperature": 1.0, "top_k": 12, "repetition_penalty": 1.4},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(device, normal, settings):
    logits = normal(301) * 2
    prompt = np.argsort(-logits)[[0, 0, 2, 300]].tolist()
    tokens, _ = sample(device, logits, prompt=prompt, count=DRAWS, **settings)
    assert_drawn_from(tokens, transformers_probabilities(logits, prompt, settings))


def test_presence_and_frequency_count_the_output_only(device):
    settings = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {3: 1.0}}
    tokens, _ = sample(
        device, [0] * 4, prompt=[0, 0], output=[1, 2, 2, 2], count=DRAWS, temperature=1, **settings
    )
    weights = np.exp([0, -0.75, -1.25, 1])
    assert_drawn_from(tokens, weights / weights.sum())


def test_draws_differ_by_seed_and_position_and_not_by_threads(isa):
    def draws(threads, **settings):
        return sample(CpuDevice(threads, isa), [0] * 100, count=30, temperature=1, **settings)[0]

    assert draws(1, seed=2**64 - 1) == draws(4, seed=2**64 - 1)
    assert len({tuple(draws(1, seed=seed, output=output)) for seed in (0, 1) for output in ([], [5])}) == 4


@pytest.mark.parametrize("size", [1, 3, 17, 63, 64, 65, 2049])
def test_scores_are_of_the_raw_distribution(device, normal, size):
    logits = normal(size) * 5
    expected = torch.from_numpy(logits).double().log_softmax(0).numpy()
    (token,), scores = sample(device, logits, logprobs=20, temperature=0.3, logit_bias={size - 1: 100})
    order = np.argsort(-logits).tolist()
    assert token == size - 1
    assert scores[0].rank == order.index(token) + 1
    assert scores[0].top_ids == order[:20]
    actual = [scores[0].logprob, *scores[0].top_logprobs]
    np.testing.assert_allclose(actual, expected[[token, *order[:20]]], atol=2e-6)


def test_ties_go_to_the_lowest_id(device):
    logits = np.zeros(500)
    logits[[130, 131, 400, 499]] = 1
    tokens, scores = sample(device, logits, logprobs=6)
    assert (tokens, scores[0].top_ids) == ([130], [130, 131, 400, 499, 0, 1])
    assert set(sample(device, logits, count=200, temperature=1, top_k=3)[0]) == {130, 131, 400}


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-40}, {"temperature": 1e-5}, {"top_p": 0}, {"top_p": 1e-30}, {"min_p": 1}],
    ids=str,
)
def test_extremes_act_as_greedy(device, settings):
    assert set(sample(device, [1, 80, 79, -80], count=50, **{"temperature": 1} | settings)[0]) == {1}


def test_stop_tokens_wait_for_min_tokens(device):
    settings = {"min_tokens": 2, "stop_token_ids": frozenset({1, 2}), "logit_bias": {1: 100}}
    assert sample(device, [0, 9, 8, 1], output=[0], **settings)[0] == [3]
    assert set(sample(device, [0, 9, 8, 1], output=[0], count=99, temperature=1e300, **settings)[0]) == {0, 3}
    assert sample(device, [0, 9, 8, 1], output=[0, 0], **settings)[0] == [1]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 20, 40])
def test_logits_that_are_not_finite_give_no_token(device, bad, place):
    logits = np.zeros(41)
    logits[place] = bad
    assert sample(device, logits, temperature=1, logprobs=1) == ([NO_TOKEN], {})
