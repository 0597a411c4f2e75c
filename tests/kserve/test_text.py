import json

import numpy as np
import pytest

from tailrace.text import Tokenizer
from tests.kserve.clients import (
    TOY,
    complete,
    grpc_client,
    http_client,
    open_stream,
    outputs,
    post,
    refused,
    tensors,
    typed_request,
)
from tests.support.models import SMOL
from tests.support.server import COMPLETIONS

PROMPT = "Once upon a time"
GENERATE = f"/v2/models/{TOY}/generate"
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def events(response):
    assert response.status == 200, response.body
    return [json.loads(each.removeprefix(b"data: ")) for each in response.body.split(b"\n\n")[:-1]]


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 3},
        {"seed": 3, "n": 2, "temperature": 2, "top_k": 5, "top_p": 0.9, "max_tokens": 4},
        {"temperature": 0, "stop": ["zzz", " was"]},
        {"temperature": 0, "stop": ","},
        {"temperature": 0, "logit_bias": {"30": 100}, "stop_token_ids": [30]},
        {"temperature": 0, "guided_choice": ["yes", "no"]},
        {"temperature": 0, "guided_json": FLAG, "max_tokens": 6},
    ],
    ids=",".join,
)
def test_gives_what_v1_completions_gives(smol_server, options):
    reply = post(smol_server, COMPLETIONS, {"prompt": PROMPT, **options}).json()
    scalars = {
        name: json.dumps(each) if type(each) in (list, dict) else each for name, each in options.items()
    }
    for connect, parameters in (grpc_client, scalars), (http_client, options):
        with connect(smol_server) as client:
            result = client.infer(SMOL, tensors(client, text_input=PROMPT), parameters=parameters)
        for output, field in ("text_output", "text"), ("finish_reason", "finish_reason"):
            assert result.as_numpy(output).tolist() == [each[field].encode() for each in reply["choices"]]
    counts = result.get_response()["parameters"]
    assert all(counts[name] == reply["usage"][name] for name in ("prompt_tokens", "completion_tokens"))


def test_streamed_pieces_are_whole_characters_and_join_to_the_unary_text(smol_server):
    prompt = "🦀 щука 🦀 щука 🦀 щука"
    with grpc_client(smol_server) as client, open_stream(client) as receive:
        for max_tokens in 2, 8:
            parameters = {"max_tokens": max_tokens, "temperature": 0}
            inputs = tensors(client, text_input=prompt, stream=np.array([True]))
            client.async_stream_infer(SMOL, inputs, parameters=parameters)
            text = reason = ""
            while not reason:
                result, _ = receive()
                text += result.as_numpy("text_output")[0].decode()
                reason = result.as_numpy("finish_reason")[0]
            assert ([text], reason) == (complete(client, SMOL, prompt, **parameters), b"length")
    assert "🦀" in text


def test_a_stream_that_is_cut_inside_a_character_joins_to_the_unary_text(server, stub, toy):
    tokenizer = Tokenizer.load(toy)
    script = tokenizer.encode("🦀 щука 🦀")
    with server.strings.pulled("script", script), server.strings.pulled("slow"):
        for count in range(1, 7):
            whole = stub.ModelInfer(typed_request(TOY, "a", streaming=False, max_tokens=count))
            stream = stub.ModelStreamInfer(iter([typed_request(TOY, "a", streaming=True, max_tokens=count)]))
            responses = whole, *(each.infer_response for each in stream)
            text, *pieces = (each.outputs[0].contents.bytes_contents[0].decode() for each in responses)
            assert "".join(pieces) == text == tokenizer.decode(script[:count])


def test_token_ids_come_on_request_and_are_padded(server, client):
    options = {"n": 4, "seed": 1, "logit_bias": {"30": 100, "31": 100}, "stop_token_ids": [31]}
    reply = post(server, COMPLETIONS, {"prompt": PROMPT, "detokenize": False, **options}).json()
    expected = [each["token_ids"] for each in reply["choices"]]
    longest = max(map(len, expected))
    assert min(map(len, expected)) < longest
    parameters = {name: each if type(each) is int else json.dumps(each) for name, each in options.items()}
    inputs = tensors(client, text_input=PROMPT)
    result = client.infer(TOY, inputs, outputs=outputs(client, "token_ids"), parameters=parameters)
    assert result.as_numpy("token_ids").tolist() == [ids + [-1] * (longest - len(ids)) for ids in expected]
    assert result.as_numpy("text_output") is None


def test_a_typed_request_gets_typed_text(server, stub):
    response = stub.ModelInfer(typed_request(TOY, "Hello", streaming=False, temperature=0))
    text = server.reply(COMPLETIONS)["choices"][0]["text"]
    assert [each.contents.bytes_contents for each in response.outputs] == [[text.encode()], [b"length"]]
    assert not response.raw_output_contents


@pytest.mark.parametrize(
    ("parameters", "text"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'?"),
        ({"temperature": "hot"}, "'temperature' must be a number"),
        ({"temperature": float("nan")}, "'temperature' must be a finite number"),
        ({"max_tokens": 1.5}, "'max_tokens' must be an integer"),
        ({"max_tokens": 9000}, "8192"),
        ({"logprobs": 0}, "'logprobs' is not supported"),
        ({"echo": True}, "'echo' is not supported"),
        ({"stop_token_ids": "[1"}, "must hold JSON"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"stream": True}, "use ModelStreamInfer"),
    ],
)
def test_bad_parameters(client, parameters, text):
    with refused("INVALID_ARGUMENT", text):
        complete(client, TOY, PROMPT, **parameters)


@pytest.mark.parametrize(
    ("arrays", "text"),
    [
        ({"stream": np.array([False])}, "'text_input' is required"),
        ({"text_input": ["a", "b"]}, "must be BYTES of shape [1]"),
        ({"text_input": np.array([1], np.int32)}, "not INT32"),
        ({"text_input": [b"\xff"]}, "not UTF-8"),
        ({"text_input": ""}, "'text_input' is empty"),
        ({"text_input": " ." * 9000}, "8192"),
        ({"text_input": "a", "max_tokens": np.array([1])}, "'max_tokens' is not an input"),
        ({"text_input": "a", "streaming": np.array([True])}, "use ModelStreamInfer"),
        ({"text_input": "a", "streaming": np.array([True]), "stream": np.array([False])}, "both"),
    ],
)
def test_bad_inputs(client, arrays, text):
    with refused("INVALID_ARGUMENT", text):
        client.infer(TOY, tensors(client, **arrays))


def test_generate_and_generate_stream(server):
    text = server.reply(COMPLETIONS, max_tokens=5)["choices"][0]["text"]
    body = {"id": "g", "text_input": "Hello", "max_tokens": 5, "parameters": {"temperature": 0}}
    whole = post(server, GENERATE, body).json()
    assert (whole["id"], whole["text_output"], whole["finish_reason"]) == ("g", text, "length")
    with server.strings.pulled("slow"):
        *pieces, last = events(post(server, f"{GENERATE}_stream", body))
    assert pieces and "".join(each["text_output"] for each in [*pieces, last]) == text
    assert last["parameters"]["completion_tokens"] == 5
    assert events(post(server, f"{GENERATE}_stream", body | {"stream": False})) == [whole]
    assert post(server, GENERATE, body | {"n": 2}).json()["text_output"] == [text] * 2


@pytest.mark.parametrize(
    ("path", "fields", "text"),
    [
        (f"{GENERATE}_stream", {"colour": 1}, "Unknown field 'colour'"),
        (GENERATE, {"n": 1, "parameters": {"n": 1}}, "both in 'parameters' and outside"),
        ("/v2/models/echo/generate", {}, "does not generate text"),
    ],
)
def test_bad_generate_bodies(server, path, fields, text):
    response = post(server, path, {"text_input": "Hello", **fields})
    assert response.status == 400
    assert text in response.json()["error"]
