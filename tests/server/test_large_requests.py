"""Large requests cost no more than their size, and those past a limit are refused before the costly work."""

import asyncio
import gc
import json
import socket
import weakref
from contextlib import asynccontextmanager

import grpc
import pytest

from tailrace import GuidedDecodingParams, InvalidRequestError, SamplingParams
from tailrace.config import LlmArgs
from tailrace.engine import grammars
from tailrace.protocols.anthropic.requests import MessagesRequest
from tailrace.protocols.kserve import grpc as grpc_stream
from tailrace.protocols.kserve import grpc as kserve
from tailrace.protocols.kserve.request import TextParameters, read_parameters
from tailrace.protocols.openai.chat import ChatCompletionRequest
from tailrace.protocols.openai.completions import CompletionReply, CompletionRequest
from tailrace.protocols.openai.responses.requests import ResponsesRequest
from tailrace.protocols.schemas import MAX_VALUES, convert, decode
from tailrace.server import grpc_call, grpc_listener
from tailrace.server.listen import address_of
from tailrace.service import ChatRequest, ModelService, Tool, admission, chat

KSERVE = "/inference.GRPCInferenceService"
LONG = "a" * (grammars.MAX_SOURCE_LENGTH + 1)


@pytest.fixture(scope="module")
def service(talking_toy):
    service = ModelService(LlmArgs(model=str(talking_toy), backend="mocker"))
    yield service
    service.shutdown()


def fields(**given):
    return decode(json.dumps(given).encode(), CompletionRequest)


def test_the_prompts_of_a_batch_share_their_settings(service, monkeypatch):
    translated, translate = [], admission.lark_of
    monkeypatch.setattr(admission, "lark_of", lambda guided: translated.append(guided) or translate(guided))
    given = fields(prompt=["a", "b", "c"], logit_bias={5: 1}, stop_token_ids=[7], guided_regex="x")
    first, *others = CompletionReply(service, "toy", given).generation.requests
    assert len(translated) == 1 and first.sampling.logit_bias == {5: 1}
    for each in others:
        assert each.grammar is first.grammar
        assert each.sampling.logit_bias is each.params.logit_bias is first.sampling.logit_bias
        assert each.sampling.stop_token_ids is first.sampling.stop_token_ids
        assert each.sampling.seed != first.sampling.seed


def test_each_prompt_of_a_batch_has_its_own_room(service):
    prompts = [service.prompts.from_ids([5] * length) for length in (service.info.max_seq_len - 2, 1)]
    requests = service.admission.admit_all(prompts, SamplingParams(max_tokens=None), None, {"min_tokens": 9})
    assert [(each.params.min_tokens, each.sampling.min_tokens) for each in requests] == [(2, 2), (9, 9)]


@pytest.mark.parametrize(
    "constraint",
    [
        *({kind: LONG} for kind in ("json", "regex", "grammar", "structural_tag")),
        {"choice": [""] * (len(LONG) // 2)},
        {"structural_tag": {"triggers": [LONG]}},
    ],
    ids=lambda constraint: next(iter(constraint)),
)
def test_a_long_constraint_is_not_translated(service, monkeypatch, constraint):
    monkeypatch.delattr(admission, "lark_of")
    monkeypatch.delattr(chat, "output_grammar")
    params = SamplingParams(guided_decoding=GuidedDecodingParams(**constraint))
    with pytest.raises(InvalidRequestError, match="over 1048576 characters"):
        service.admission.admit(service.prompts.from_ids([5]), params)
    with pytest.raises(InvalidRequestError, match="over 1048576 characters"):
        service.chat.prepare(ChatRequest(messages=[{"role": "user"}], tools=[Tool("f")]), params)


@pytest.mark.parametrize(
    ("schema", "name"),
    [(ChatCompletionRequest, "messages"), (MessagesRequest, "messages"), (ResponsesRequest, "input")],
    ids=["chat", "anthropic", "responses"],
)
def test_messages_and_tools_are_counted_before_they_are_read(schema, name):
    with pytest.raises(InvalidRequestError, match="100001 items, over the limit of 100000"):
        convert({name: [0] * 100_001}, schema)
    with pytest.raises(InvalidRequestError, match="1025 items, over the limit of 1024"):
        convert({name: [{"role": "user", "content": "Hello"}], "tools": [0] * 1025}, schema)


def test_biases_are_counted_before_they_are_read(service):
    bias = dict.fromkeys(range(-1, service.info.vocab_size))
    with pytest.raises(InvalidRequestError, match=f"has {len(bias)} entries"):
        CompletionReply(service, "toy", fields(prompt="a", logit_bias=bias))


def test_json_in_kserve_parameters_is_not_built_early():
    longest, longer = ["\U0001f30a" * 1024] * 64, json.dumps(["a"] * 2**18)
    assert read_parameters({"stop": json.dumps(longest)}, TextParameters).stop == longest
    given = read_parameters({"stop": longer, "stop_token_ids": " [5] "}, TextParameters)
    assert (given.stop, given.stop_token_ids) == (longer, [5])
    # Each is within the limit, and is malformed only at its end, where building it would fail.
    half = "[" + "0," * (MAX_VALUES // 2) + "]"
    with pytest.raises(InvalidRequestError, match=f"over {MAX_VALUES} values"):
        read_parameters({"stop_token_ids": half, "guided_choice": half}, TextParameters)


@asynccontextmanager
async def listening():
    """A channel to a listener with no models, on this event loop."""
    bound = socket.create_server(("127.0.0.1", 0))
    address = address_of(bound)
    listener = grpc_listener.GrpcListener(None, None, None, [bound])
    try:
        async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel
    finally:
        await listener.close()


def test_an_answered_grpc_message_is_freed_without_the_collector(monkeypatch):
    class Message:
        id, ByteSize = "", int

    messages = []

    def parse(*_):
        messages.append(weakref.ref(message := Message()))
        return message

    async def start_run(*_, **__):
        raise InvalidRequestError("Refused.")

    monkeypatch.setattr(grpc_call, "parse", parse)
    for module in kserve, grpc_stream:
        monkeypatch.setattr(module, "start_run", start_run)

    async def scenario():
        async with listening() as channel:
            stream = channel.stream_stream(f"{KSERVE}/ModelStreamInfer")(timeout=60)
            await stream.write(b"a")
            assert b"Refused." in await stream.read()
            assert await channel.unary_unary(f"{KSERVE}/ModelInfer")(b"a", timeout=60).details() == "Refused."
            assert [each() for each in messages] == [None, None]
            stream.cancel()

    gc.disable()
    try:
        asyncio.run(scenario())
    finally:
        gc.enable()
