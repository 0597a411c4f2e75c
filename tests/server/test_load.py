"""Full queues, small KV pools, and clients that leave or never read."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tailrace.backends.interface import NO_TOKEN
from tests.support.puppet import Strings
from tests.support.server import CHAT, COMPLETIONS, Server, finish, wait_until

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow_server(talking_toy, tmp_path_factory):
    """One place in the batch and two in the queue, behind an API key."""
    strings = Strings(tmp_path_factory.mktemp("strings"))
    strings.pull("slow")
    flags = "--max_batch_size", 1, "--max_queue_size", 2, "--api_key", "key"
    with Server(talking_toy, *flags, strings=strings, api_key="key") as server:
        yield server
        assert "ERROR" not in server.log


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work(narrow_server, path, stream):
    server = narrow_server
    cancelled = server.metric("requests_finished_total", finish_reason="cancelled")
    running = server.begin_post(path, stream=stream, **ENDLESS)
    server.wait_for_metrics(requests_running=1)
    queued = server.begin_post(path, stream=stream, n=2, **ENDLESS)
    server.wait_for_metrics(requests_waiting=2)
    queued.close()
    server.wait_for_metrics(requests_running=1, requests_waiting=0)
    with server.strings.pulled("hold"):
        running.close()
        wait_until(
            lambda: server.metric("requests_finished_total", finish_reason="cancelled") == cancelled + 3
        )
        steps = server.metric("steps_total")
    server.wait_until_idle()
    assert server.metric("steps_total") <= steps + 2


def test_a_full_queue_is_a_429_until_there_is_room(narrow_server):
    server = narrow_server
    with server.strings.pulled("hold"):
        accepted = [server.begin_post(COMPLETIONS, max_tokens=2) for _ in range(3)]
        wait_until(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 3)
        refused = server.post(CHAT, stream=True)
        assert (refused.error(429)["code"], refused.headers["retry-after"]) == ("queue_full", "1")
        with pytest.raises(openai.RateLimitError):
            server.client().completions.create(model=server.model, prompt="a")
        assert server.get("/health").status == 200
    assert [finish(each).status for each in accepted] == [200] * 3
    assert server.post(CHAT, max_tokens=1).status == 200
    assert server.metric("requests_rejected_total") == 2


def test_a_request_that_could_never_fit_the_queue_is_a_400(narrow_server):
    assert "max_queue_size" in narrow_server.post(COMPLETIONS, prompt=["a", "b"], n=2).error(400)["message"]


def test_a_client_that_never_reads_holds_nobody_up(toy_server):
    body = json.dumps(
        {"prompt": "a", "stream": True, "logprobs": 20, "n": 16, "max_tokens": 800, "ignore_eos": True}
    )
    generated = toy_server.metric("generation_tokens_total")
    connection = toy_server.begin("POST", COMPLETIONS, body)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    toy_server.wait_for_metrics(generation_tokens_total=generated + 12800, kv_cache_blocks_in_use=0)
    assert toy_server.post(COMPLETIONS).status == 200
    counts = [len(event["choices"][0]["logprobs"]["tokens"]) for event in finish(connection).events()]
    assert sum(counts) == 12800
    # No chunk was made while the socket was full: what piled up came out in one piece.
    assert max(counts) > 50


def test_logits_that_are_not_finite_fail_only_their_request(toy_server):
    with toy_server.strings.pulled("script", [30, 30, NO_TOKEN]):
        assert toy_server.post(COMPLETIONS).error(500)["type"] == "server_error"
        with pytest.raises(openai.APIError):
            list(
                toy_server.client(strict=False).completions.create(
                    model=toy_server.model, prompt="a", stream=True
                )
            )
    assert toy_server.post(COMPLETIONS).status == 200


def test_a_small_kv_pool_lowers_the_context(talking_toy):
    with Server(talking_toy, "--set", "kv_cache_config.max_tokens=512") as server:
        context = server.get("/v1/models").json()["data"][0]["max_model_len"]
        assert 480 <= context <= 512
        for length in 1000, *range(480, 521):
            status = server.post(COMPLETIONS, prompt=[30] * length).status
            assert status == (200 if length + 16 <= context else 400)
        assert server.post(COMPLETIONS).status == 200


def test_under_kv_pressure_all_finish_with_the_text_of_a_solo_run(talking_toy, toy_server):
    fields = {"max_tokens": 600, "ignore_eos": True, "temperature": 1, "seed": 1}
    solo = toy_server.reply(COMPLETIONS, **fields)["choices"]
    flags = "--set", "kv_cache_config.max_tokens=1024", "--set", "kv_cache_config.enable_block_reuse=false"
    with Server(talking_toy, *flags) as server, ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda _: server.reply(COMPLETIONS, **fields), range(16)))
        assert [reply["choices"] for reply in replies] == [solo] * 16
        assert server.metric("preemptions_total") > 0
        server.wait_until_idle()
