"""Places in the queue, and the memory budget, under seeded random traffic."""

import random

import pytest

from tailrace import LLM, SamplingParams
from tailrace.errors import InvalidRequestError, OverloadedError
from tailrace.memory import SMALL_BYTES, MemoryBudget, budget
from tailrace.service.request_queue import RequestQueue


class Request:
    def __init__(self, sequences, most_bytes=0):
        self.choices, self.most_bytes = [None] * sequences, most_bytes


def test_a_request_that_fills_the_queue_keeps_only_its_like_out():
    queue = RequestQueue(10)
    queue.add([Request(10)])
    with pytest.raises(OverloadedError):
        queue.add([Request(6)])
    queue.add([Request(1) for _ in range(9)])
    with pytest.raises(OverloadedError):
        queue.add([Request(1)])


@pytest.mark.parametrize("seed", range(5))
def test_places_and_bytes_all_come_back(seed, monkeypatch):
    draws, queue, held, refused = random.Random(seed), RequestQueue(32), [], 0
    monkeypatch.setattr("tailrace.service.request_queue.budget", memory := MemoryBudget(1000))
    for _ in range(2000):
        if held and draws.random() < 0.45:
            queue.remove(held.pop(draws.randrange(len(held))))
            continue
        batch = [
            Request(draws.choice([1, 1, 4, 32]), draws.randrange(100)) for _ in range(draws.randint(1, 3))
        ]
        try:
            queue.add(batch)
            held += batch
        except OverloadedError:
            refused += 1
        assert queue.sequences == sum(len(each.choices) for each in held) and len(held) <= 32
        assert memory.used == sum(each.most_bytes for each in held) <= 1000
    assert refused


def test_large_reservations_leave_room_for_small_ones():
    memory = MemoryBudget(16 * SMALL_BYTES)
    with pytest.raises(InvalidRequestError, match=r"could take 31 MB of memory.* only 29 MB"):
        memory.reserve(15 * SMALL_BYTES)
    large = memory.reserve(14 * SMALL_BYTES)
    with pytest.raises(OverloadedError):
        memory.reserve(SMALL_BYTES + 1)
    small = [memory.reserve(SMALL_BYTES) for _ in range(2)]
    with pytest.raises(OverloadedError):
        memory.reserve(1)
    del large, small
    assert memory.used == 0


def test_a_list_of_prompts_larger_than_the_budget_is_fed_in_as_memory_returns(smol, monkeypatch):
    with LLM(smol, backend="mocker", speedup_ratio=0) as llm:
        monkeypatch.setattr(budget, "limit", budget.used + 50_000)
        outputs = llm.generate([[5] * 1000] * 40, SamplingParams(max_tokens=3, ignore_eos=True))
    assert [each.outputs[0].length for each in outputs] == [3] * 40
