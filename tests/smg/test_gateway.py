"""The `openai` client, the real `smg` gateway, and SmolLM2 behind it."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.smg.clients import KV_EVENTS, Gateway, bundle_of, completes, finished, request, stub_of
from tests.support.models import SMOL
from tests.support.puppet import Strings
from tests.support.server import CHAT, Server, wait_until

COUNT = [{"role": "user", "content": "Count from one to ten."}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def gateway(worker, stub, tmp_path_factory):
    """Its tokenizer is the one that GetTokenizer sends."""
    bundle_of(stub).extractall(tokenizer := tmp_path_factory.mktemp("tokenizer"))
    with Gateway([worker], tokenizer, "--disable-circuit-breaker", "--tool-call-parser", "json") as gateway:
        yield gateway


def chat(gateway, **fields):
    base = {"model": SMOL, "messages": COUNT, "temperature": 0, "max_tokens": 12}
    return gateway.client.chat.completions.create(**base | fields)


def texts_of(stream):
    texts = {}
    for choice in (choice for chunk in stream for choice in chunk.choices):
        texts[choice.index] = texts.get(choice.index, "") + (choice.delta.content or "")
    return [texts[index] for index in sorted(texts)]


def test_a_chat_is_the_one_that_the_worker_gives_over_http(gateway, worker):
    own = worker.reply(CHAT, messages=COUNT, max_tokens=12, logprobs=True)
    (expected,) = own["choices"]
    text = expected["message"]["content"]
    reply = chat(gateway, logprobs=True, top_logprobs=2)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (text, expected["finish_reason"])
    assert reply.usage.total_tokens == own["usage"]["total_tokens"]
    logprobs = [each["logprob"] for each in expected["logprobs"]["content"]]
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(logprobs, abs=1e-4)
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
    assert texts_of(chat(gateway, stream=True, n=2)) == [text] * 2
    assert [(each.index, each.message.content) for each in chat(gateway, n=2).choices] == [
        (0, text),
        (1, text),
    ]


def test_a_stop_string_cuts_the_text(gateway):
    text = chat(gateway).choices[0].message.content
    stop = text[12:18]
    (choice,) = chat(gateway, stop=[stop], max_tokens=8000).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")
    assert texts_of(chat(gateway, stop=[stop], stream=True)) == [choice.message.content]


def test_a_json_schema_is_kept(gateway):
    format = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    (choice,) = chat(gateway, response_format=format, max_tokens=30).choices
    assert json.loads(choice.message.content) in ({"city": "Paris"}, {"city": "Rome"})
    assert choice.finish_reason == "stop"


def test_a_tool_is_called(gateway):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    choice = {"type": "function", "function": {"name": "weather"}}
    (call,) = chat(gateway, tools=tools, tool_choice=choice, max_tokens=30).choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) in ({"city": "Paris"}, {"city": "Rome"})


def test_our_refusal_reaches_the_client(gateway):
    with pytest.raises(openai.BadRequestError, match="guided_decoding"):
        chat(gateway, extra_body={"regex": "("})


def test_a_client_that_leaves_stops_the_work(gateway, worker):
    cancelled = finished(worker, "cancelled")
    with chat(gateway, stream=True, max_tokens=8000, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    worker.wait_until_idle()
    assert finished(worker, "cancelled") == cancelled + 1


def test_the_gateway_indexes_our_blocks(gateway, worker, stub):
    wait_until(lambda: gateway.metric("kv_event_batches_total", worker))
    before = gateway.metric("kv_event_blocks_total", worker, op="stored")
    completes(stub, request([901] * 65, max_tokens=1))
    wait_until(lambda: gateway.metric("kv_event_blocks_total", worker, op="stored") >= before + 2)
    assert gateway.metric("kv_event_parentless_blocks_total") == gateway.metric("kv_event_gaps_total") == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
def test_prompts_go_to_the_worker_that_has_them_cached(worker, smol):
    """The gateway has never seen these prompts, so only the events can have told it."""
    with Server(SMOL, "--grpc_port", 0, KV_EVENTS) as other:
        owners = [worker, other, other, worker, other, worker]
        prompts = [f"{number} " + "The river runs past the mill. " * 12 for number in range(len(owners))]

        def cache(places):
            for place in places:
                owners[place].reply("/v1/completions", prompt=prompts[place], max_tokens=1)

        cache(range(3))
        with Gateway([worker, other], smol, "--policy", "cache_aware", "--worker-warmup-secs", 0) as gateway:
            wait_until(lambda: all(gateway.metric("kv_index_blocks", each) for each in (worker, other)))
            before = gateway.metric("kv_index_blocks")
            cache(range(3, 6))
            wait_until(lambda: gateway.metric("kv_index_blocks") >= before + 6)
            for owner, prompt in zip(owners, prompts, strict=True):
                count = finished(owner, "length")
                gateway.client.completions.create(model=SMOL, prompt=prompt, max_tokens=1, temperature=0)
                assert finished(owner, "length") == count + 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
def test_without_events_a_prompt_goes_where_the_gateway_sent_it_before(smol):
    flags = "--grpc_port", 0, "--backend=mocker"
    with (
        Server(SMOL, *flags) as first,
        Server(SMOL, *flags) as second,
        Gateway([first, second], smol, "--policy", "cache_aware", "--worker-warmup-secs", 0) as gateway,
    ):
        wait_until(lambda: gateway.metric("kv_events_unavailable") == 2)

        def owner_of(number):
            before = finished(first, "length")
            prompt = f"{number} " + "The river runs past the mill. " * 40
            gateway.client.completions.create(model=SMOL, prompt=prompt, max_tokens=1, temperature=0)
            return first if finished(first, "length") > before else second

        owners = [owner_of(number) for number in range(21)]
        assert set(owners) == {first, second}
        assert [owner_of(number) for number in range(21)] == owners
        assert gateway.metric("kv_event_blocks_total") == 0


@pytest.mark.slow
def test_a_restarted_worker_replaces_what_the_gateway_knew_of_it(smol):
    with Server(SMOL, "--grpc", KV_EVENTS) as first, Gateway([first], smol) as gateway:
        completes(stub_of(first), request([902] * 97, max_tokens=1))
        wait_until(lambda: gateway.metric("kv_index_blocks", first) == 3)
        first.process.kill()
        first.process.wait()
        with Server(SMOL, "--grpc", KV_EVENTS, port=first.grpc_port) as second:
            completes(stub_of(second), request([903] * 33, max_tokens=1))
            wait_until(lambda: gateway.metric("kv_index_blocks", second) == 1)


@pytest.mark.slow
def test_no_request_is_lost_when_one_of_two_workers_is_stopped(worker, smol, tmp_path):
    strings = Strings(tmp_path)
    with (
        Server(SMOL, "--grpc_port", 0, "--shutdown_grace", 60, strings=strings) as leaving,
        Gateway([worker, leaving], smol, "--policy", "round_robin") as gateway,
        ThreadPoolExecutor(4) as pool,
    ):

        def ask():
            return texts_of(chat(gateway, stream=True))

        expected = ask()
        with strings.pulled("hold"):
            under_way = [pool.submit(ask) for _ in range(2)]
            wait_until(lambda: any(each.done() for each in under_way))
            leaving.process.send_signal(signal.SIGTERM)
            leaving.wait_for_log("Shutting down")
            assert [ask() for _ in range(3)] == [expected] * 3
            assert not all(each.done() for each in under_way)
        assert [each.result() for each in under_way] == [expected] * 2
        assert leaving.process.wait(30) == 0
        assert [ask() for _ in range(3)] == [expected] * 3


@pytest.mark.slow
def test_the_gateway_waits_for_a_worker_that_is_loading(smol, tmp_path):
    strings = Strings(tmp_path)
    strings.pull("hold_load")
    with (
        Server(SMOL, "--grpc", strings=strings, ready=False) as loading,
        Gateway([loading], smol, "--worker-startup-check-interval", 1, ready=False) as gateway,
    ):
        time.sleep(5)  # Several of its attempts to register the worker.
        strings.release("hold_load")
        gateway.wait_for_workers(1)
        assert chat(gateway).usage.completion_tokens == 12
