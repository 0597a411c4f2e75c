"""A damaged request is answered or refused as the client's fault, on every protocol."""

import json
import struct
from collections import Counter
from contextlib import suppress

import grpc
import pytest
from google.protobuf.message import DecodeError
from smg_grpc_proto.generated import trtllm_service_pb2 as smg
from tritonclient.grpc import service_pb2 as kserve

from tests.fuzz.mutations import damaged_bytes, damaged_trees
from tests.support.models import EMBEDDER, RERANKER
from tests.support.server import Server

TOOL = {
    "name": "f",
    "description": "d",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TEXT = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
BODIES = {
    "/v1/completions": {
        "prompt": ["a", "b"],
        "max_tokens": 2,
        "stop": ["x"],
        "logit_bias": {"5": 1},
        "logprobs": 1,
    },
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "b"},
        ],
        "tools": [{"type": "function", "function": TOOL}],
        "max_tokens": 2,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "b"},
        ],
        "tools": [{"type": "function", **TOOL}],
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {"role": "user", "content": "a"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "b"}]},
        ],
        "tools": [{"name": "f", "input_schema": TOOL["parameters"]}],
        "max_tokens": 2,
    },
    "/v2/models/m/infer": {
        "inputs": [TEXT | {"data": ["a"]}],
        "parameters": {"max_tokens": 2, "stop": ["x"]},
        "outputs": [{"name": "token_ids", "parameters": {"binary_data": True}}],
    },
    "/v2/models/echo/infer": {
        "id": "1",
        "inputs": [
            {"name": "a", "datatype": "FP16", "shape": [2, 1], "data": [[1], [2.5]]},
            {"name": "b", "datatype": "UINT8", "shape": [2], "data": [1, 2]},
            {"name": "c", "datatype": "BOOL", "shape": [], "data": [True]},
        ],
    },
    "/v2/models/m/generate": {"text_input": "a", "n": 2, "parameters": {"max_tokens": 2, "stop": ["x"]}},
    "/tokenize": {
        "messages": [{"role": "user", "content": "a"}],
        "tools": [{"type": "function", "function": TOOL}],
        "return_token_strs": True,
    },
    "/detokenize": {"tokens": [5, 600], "skip_special_tokens": True},
}
ENCODER_BODIES = {
    "/v1/embeddings": (
        EMBEDDER,
        {
            "add_special_tokens": True,
            "input": [[101, 7], [8]],
            "encoding_format": "base64",
            "truncate_prompt_tokens": 4,
        },
    ),
    "/v1/rerank": (
        RERANKER,
        {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "max_tokens_per_doc": 4},
    ),
}
INFER = "/inference.GRPCInferenceService/ModelInfer"
STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"
MESSAGES = {
    "raw": kserve.ModelInferRequest(
        model_name="echo",
        inputs=[TEXT | {"shape": [2]}, {"name": "b", "datatype": "INT64", "shape": [1, 2]}],
        raw_input_contents=[struct.pack("<I2sI", 2, b"ab", 0), bytes(16)],
    ),
    "typed": kserve.ModelInferRequest(
        model_name="echo",
        inputs=[{"name": "a", "datatype": "INT8", "shape": [3], "contents": {"int_contents": [1, -2, 3]}}],
        outputs=[{"name": "a"}],
    ),
    "text": kserve.ModelInferRequest(
        model_name="m",
        inputs=[TEXT | {"contents": {"bytes_contents": [b"Hello"]}}],
        parameters={"n": {"int64_param": 2}},
    ),
    "smg": smg.GenerateRequest(
        request_id="r",
        tokenized={"input_token_ids": [5, 600, 7000]},
        sampling_config={"temperature": 0.5, "top_k": 3, "top_p": 0.9, "seed": 1},
        output_config={"logprobs": 2},
        max_tokens=2,
        stop=["x"],
    ),
}


@pytest.fixture(scope="module")
def server(smol):
    flags = "--backend=mocker", "--speedup_ratio=0", "--max_seq_len=512", "--echo_model", "--grpc_port=0"
    with Server(smol, "--served_model_name=m", *flags) as server:
        server.wait_for_log("Serving m ")
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log, server.log


def check_damaged(server, path, body):
    sound, statuses = json.dumps(body).encode(), Counter()
    assert server.request("POST", path, sound).status == 200
    for damaged in *damaged_bytes(sound, 150), *map(json.dumps, damaged_trees(body, 250)):
        reply = server.request("POST", path, damaged)
        assert reply.status in (200, 400, 404), (damaged, reply.body, server.log[-2000:])
        statuses[reply.status] += 1
    assert statuses[200] and statuses[400]


@pytest.mark.parametrize("path", BODIES)
def test_http(server, path):
    check_damaged(server, path, BODIES[path] | ({} if "/v2/" in path else {"model": "m"}))


@pytest.mark.parametrize("path", ENCODER_BODIES)
def test_encoders(path):
    model, body = ENCODER_BODIES[path]
    with Server(model, "--served_model_name=m", "--set=threads=1") as server:
        check_damaged(server, path, body | {"model": "m"})


def test_a_kserve_stream(server):
    sound = MESSAGES["raw"].SerializeToString()
    with server.channel() as channel:
        call = channel.stream_stream(STREAM, response_deserializer=kserve.ModelStreamInferResponse.FromString)
        messages = []
        for damaged in damaged_bytes(sound, 400):
            with suppress(DecodeError):  # That would end the stream.
                kserve.ModelInferRequest.FromString(damaged)
                messages.append(damaged)
        errors = [each.error_message for each in call(iter(messages), timeout=60)]
    assert len(errors) == len(messages) and any(errors) and not all(errors)
    assert "Traceback" not in server.log


def test_binary_tensors_over_rest(server):
    inputs = [TEXT | {"shape": [2]}, {"name": "b", "datatype": "INT64", "shape": [1, 2]}]
    tensors = MESSAGES["raw"].raw_input_contents
    sizes = [{"parameters": {"binary_data_size": len(each)}} for each in tensors]
    tree, data = {"inputs": list(map(dict.__or__, inputs, sizes))}, b"".join(tensors)
    bodies = [(each, data) for each in damaged_trees(tree, 100)]
    statuses = set()
    for fields, tail in (tree, data), *bodies, *((tree, each) for each in damaged_bytes(data, 100)):
        head = json.dumps(fields).encode()
        headers = {"Inference-Header-Content-Length": str(len(head))}
        statuses.add(server.request("POST", "/v2/models/echo/infer", head + tail, headers).status)
    assert statuses == {200, 400}


@pytest.mark.parametrize("name", MESSAGES)
def test_grpc(server, name):
    sound, codes = MESSAGES[name].SerializeToString(), Counter()
    with server.channel() as channel:
        call = channel.unary_stream("/trtllm.TrtllmService/Generate" if name == "smg" else INFER)
        assert list(call(sound, timeout=60))
        for damaged in damaged_bytes(sound, 400):
            try:
                codes["OK"] += bool(list(call(damaged, timeout=60)))
            except grpc.RpcError as error:
                assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), (damaged, server.log[-2000:])
                codes[error.code().name] += 1
    assert codes["OK"] and codes["INVALID_ARGUMENT"]
