"""tritonclient and plain stubs, pointed at a test's server."""

import json
import queue
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

TOY = "toys/talking"
FOREVER = {"max_tokens": 8000, "ignore_eos": True}
_HTTP_STATUSES = {
    "INVALID_ARGUMENT": "400",
    "UNAUTHENTICATED": "401",
    "PERMISSION_DENIED": "403",
    "NOT_FOUND": "404",
    "UNAVAILABLE": "503",
}


def grpc_client(server):
    return triton_grpc.InferenceServerClient(
        server.grpc_address, channel_args=[("grpc.enable_http_proxy", 0)]
    )


def http_client(server):
    return triton_http.InferenceServerClient(f"127.0.0.1:{server.port}")


def module_of(client):
    return triton_grpc if isinstance(client, triton_grpc.InferenceServerClient) else triton_http


def tensors(client, **arrays):
    """A string, or a list of them, stands for BYTES."""
    inputs = []
    for name, value in arrays.items():
        array = np.array(value, object, ndmin=1) if isinstance(value, str | list) else value
        inputs.append(module_of(client).InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def outputs(client, *names):
    return [module_of(client).InferRequestedOutput(name) for name in names]


def complete(client, model, prompt, **parameters):
    result = client.infer(model, tensors(client, text_input=prompt), parameters=parameters)
    return [text.decode() for text in result.as_numpy("text_output")]


@contextmanager
def refused(status, text):
    with pytest.raises((InferenceServerException, grpc.RpcError)) as caught:
        yield
    error = caught.value
    is_plain = isinstance(error, grpc.RpcError)
    code, message = (error.code(), error.details()) if is_plain else (error.status(), error.message())
    assert str(code) in (f"StatusCode.{status}", _HTTP_STATUSES[status]), message
    assert text in message


def post(server, path, body, headers=None):
    return server.request("POST", path, json.dumps(body), headers)


@contextmanager
def plain_stub(server):
    with server.channel() as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def typed_request(model, prompt, id="", streaming=True, **parameters):
    fields = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
    text = {"bytes_contents": [prompt.encode()]}
    return service_pb2.ModelInferRequest(
        model_name=model,
        id=id,
        inputs=[
            {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "contents": text},
            {
                "name": "streaming",
                "datatype": "BOOL",
                "shape": [1],
                "contents": {"bool_contents": [streaming]},
            },
        ],
        parameters={name: {fields[type(value)]: value} for name, value in parameters.items()},
    )


def is_final(response):
    assert "triton_final_response" in response.parameters
    return response.parameters["triton_final_response"].bool_param


@contextmanager
def open_stream(client):
    """Gives a function that waits for the next result and error."""
    results = queue.Queue()
    client.start_stream(lambda result, error: results.put((result, error)))
    try:
        yield lambda: results.get(timeout=60)
    finally:
        client.stop_stream(cancel_requests=True)
