"""What legal but costly requests do to a server's memory, and to its queue."""

import json
import select

import pytest

from tailrace.protocols.http import json_pieces
from tests.support.server import CHAT, COMPLETIONS, Server, finish, wait_until

MOCKER = "--backend=mocker", "--speedup_ratio=0"
SCORED = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
MIB = 2**20


def test_iterators_become_arrays_at_any_depth():
    def value(array):
        rows = [{"a\0": array([]), "b": array([array([1, "\0"]), None])}, 2.5]
        return {"first": array(rows), "plain": [array(["x"])], "last": 1}

    assert json.loads(b"".join(json_pieces(value(iter)))) == value(list)


def test_waiting_prompts_are_compact_and_refused_once_the_budget_is_spent(smol):
    slow = "--backend=mocker", "--max_batch_size=1", "--set=mocker_config.step_ms=1000"
    with Server(smol, *slow, free_memory=170 * MIB) as server:
        server.reply(COMPLETIONS, max_tokens=1)
        before, waiting, idle = server.peak_memory, [], server.metric("request_memory_bytes")

        def is_answered():
            return bool(select.select([waiting[-1].sock], [], [], 0)[0])

        while not (waiting and is_answered()):
            assert len(waiting) < 100
            waiting.append(server.begin_post(COMPLETIONS, prompt=[[300] * 100] * 20, max_tokens=2000))
            wait_until(lambda: is_answered() or server.metric("requests_waiting") >= 20 * len(waiting) - 1)
        refusal = finish(waiting.pop())
        assert "memory" in refusal.error(429)["message"] and refusal.headers["retry-after"]
        for connection in waiting:
            connection.close()
        wait_until(lambda: server.metric("request_memory_bytes") < idle + MIB)

        waiting = [server.begin_post(COMPLETIONS, prompt=[300] * 8000) for _ in range(100)]
        wait_until(lambda: server.metric("requests_waiting") >= 99)
        assert server.peak_memory - before < 20 * MIB  # As lists, their tokens alone took 35 MiB.


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_with_logprobs_is_never_in_memory_whole(smol, stream):
    with Server(smol, *MOCKER) as server:
        server.reply(CHAT, **SCORED)
        before = server.peak_memory
        connection = server.begin_post(CHAT, **SCORED, n=4, max_tokens=3000, stream=stream)
        server.wait_for_metrics(generation_tokens_total=12016)  # All of it is unread.
        reply = finish(connection)
        chunks = reply.events() if stream else [reply.json()]
        scores = [choice["logprobs"] for chunk in chunks for choice in chunk["choices"] if choice["logprobs"]]
        assert [len(entry["top_logprobs"]) for each in scores for entry in each["content"]] == [20] * 12000
        assert server.peak_memory - before < len(reply.body)


def test_a_request_that_could_never_fit_is_refused_for_good(smol):
    with Server(smol, *MOCKER, free_memory=170 * MIB) as server:
        error = server.post(CHAT, **SCORED, n=40, max_tokens=8000).error(400)
        assert "give the server more memory" in error["message"]


def test_a_finished_stream_keeps_its_place_until_it_is_read(smol):
    with Server(smol, *MOCKER, "--max_batch_size=1", "--max_queue_size=1") as server:
        unread = [server.begin_post(CHAT, **SCORED, max_tokens=3000, stream=True) for _ in range(2)]
        server.wait_for_metrics(generation_tokens_total=6000, requests_running=0)
        assert "queue is full" in server.post(CHAT).error(429)["message"]
        assert finish(unread[0]).events()
        assert server.post(CHAT).status == 200


def test_one_request_cannot_fill_the_queue(smol):
    with Server(smol, "--backend=mocker", "--max_batch_size=4", "--max_queue_size=4") as server:
        large = server.begin_post(COMPLETIONS, n=8, max_tokens=8000, ignore_eos=True)
        server.wait_for_metrics(requests_running=4, requests_waiting=4)
        assert server.post(COMPLETIONS, n=8).status == 429
        assert server.reply(COMPLETIONS, max_tokens=4)["usage"]["completion_tokens"] == 4
        large.close()
