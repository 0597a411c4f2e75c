"""Clients that hold on: half never read their streams, and half never finish their requests."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial

import grpc
from smg_grpc_proto.generated import trtllm_service_pb2 as smg

from benchmarks.dialects import DIALECTS
from benchmarks.models import MODELS
from tailrace.bench.stress.deployment import Deployment
from tailrace.protocols.kserve.schema import message_class

IDLE_CLIENTS = 1000
"""Of each kind."""

_PROMPT, _MAX_TOKENS = "Hello " * 100, 8000
_KSERVE_MESSAGE = message_class("ModelInferRequest")(
    model_name=MODELS["135M"],
    parameters={"stream": {"bool_param": True}, "max_tokens": {"int64_param": _MAX_TOKENS}},
    inputs=[
        {
            "name": "text_input",
            "datatype": "BYTES",
            "shape": [1],
            "contents": {"bytes_contents": [_PROMPT.encode()]},
        }
    ],
)
_SMG_MESSAGE = smg.GenerateRequest(
    tokenized={"input_token_ids": [5000] * 100}, max_tokens=_MAX_TOKENS, streaming=True
)


@asynccontextmanager
async def _over_http(deployment: Deployment) -> AsyncIterator[None]:
    """The slow ones send a byte a second."""

    async def trickle() -> None:
        for byte in body:
            for connection in connections[IDLE_CLIENTS:]:
                connection.send(bytes([byte]))
            await asyncio.sleep(1)

    body = json.dumps({"prompt": _PROMPT, "max_tokens": _MAX_TOKENS, "stream": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body)
    host, port = deployment.root.removeprefix("http://").rsplit(":", 1)
    with ExitStack() as cleanup:
        connections = []
        for number in range(2 * IDLE_CLIENTS):
            connections.append(cleanup.enter_context(socket.create_connection((host.strip("[]"), int(port)))))
            connections[-1].sendall(head + body * (number < IDLE_CLIENTS))
        cleanup.callback(asyncio.create_task(trickle()).cancel)
        yield


@asynccontextmanager
async def _over_grpc(method: str, message: bytes, deployment: Deployment) -> AsyncIterator[None]:
    """Each has its own connection. The slow ones open a call, and send no message."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    async with AsyncExitStack() as cleanup:
        calls = []
        for _ in range(2 * IDLE_CLIENTS):
            channel = grpc.aio.insecure_channel(deployment.grpc_address, options)
            calls.append((await cleanup.enter_async_context(channel)).stream_stream(method)())
        await asyncio.gather(*(call.wait_for_connection() for call in calls))
        await asyncio.gather(*(call.write(message) for call in calls[:IDLE_CLIENTS]))
        yield


IDLERS = {
    "http": _over_http,
    "kserve": partial(_over_grpc, DIALECTS["kserve"].path, _KSERVE_MESSAGE.SerializeToString()),
    "smg": partial(_over_grpc, DIALECTS["smg"].path, _SMG_MESSAGE.SerializeToString()),
}
