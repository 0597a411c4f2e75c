"""How each protocol asks the mocker for a greedy stream, and how many tokens a message holds.

Each of the mocker's tokens is a space and a word, so the spaces in a text count them.
"""

import json
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from smg_grpc_proto.generated import trtllm_service_pb2 as smg
from tritonclient.grpc import service_pb2 as kserve

from benchmarks.mocker_server import SERVED_NAME, MockerServer
from benchmarks.wire import GrpcClient, SseClient

Client = SseClient | GrpcClient
Arrivals = list[tuple[float, int]]
"""Of one stream: the time and the number of tokens of each message that has any."""


class Dialect(NamedTuple):
    path: str
    request: Callable[[int, int], bytes]
    """From a number that sets the prompt apart, and the tokens to ask for."""
    count_tokens: Callable[[bytes], int]

    def connect(self, server: MockerServer, streams: int) -> Client:
        if self.path.startswith("/v1/"):
            return SseClient(server.http_port, self.path, streams)
        return GrpcClient(server.grpc_port, self.path)

    def arrivals(self, client: Client, tokens: int) -> Iterator[Arrivals]:
        """Of the client's last run, in which every stream must have brought `tokens`."""
        for messages in client.messages():
            counts = [(time, count) for time, message in messages if (count := self.count_tokens(message))]
            if (arrived := sum(count for _, count in counts)) != tokens:
                raise SystemExit(f"{self.path} sent {arrived} of {tokens} tokens, and last {messages[-1:]}.")
            yield counts


def _prompt(number: int) -> str:
    return f"Tell me story number {number}."


def _json(tokens: int, **fields: Any) -> bytes:
    common = {"model": SERVED_NAME, "max_tokens": tokens, "temperature": 0, "stream": True}
    return json.dumps(common | fields).encode()


def _completion_request(number: int, tokens: int) -> bytes:
    return _json(tokens, prompt=_prompt(number))


def _chat_request(number: int, tokens: int) -> bytes:
    return _json(tokens, messages=[{"role": "user", "content": _prompt(number)}])


def _kserve_request(number: int, tokens: int) -> bytes:
    text = _prompt(number).encode()
    return kserve.ModelInferRequest(
        model_name=SERVED_NAME,
        id=str(number),
        parameters={"max_tokens": {"int64_param": tokens}, "temperature": {"double_param": 0}},
        inputs=[
            {"name": "text_input", "datatype": "BYTES", "shape": [1]},
            {"name": "streaming", "datatype": "BOOL", "shape": [1]},
        ],
        raw_input_contents=[struct.pack("<I", len(text)) + text, b"\1"],
    ).SerializeToString()


def _smg_request(number: int, tokens: int) -> bytes:
    return smg.GenerateRequest(
        request_id=str(number),
        tokenized={"input_token_ids": [1000 + number, *range(500, 508)]},
        sampling_config={"temperature": 0},
        max_tokens=tokens,
        streaming=True,
    ).SerializeToString()


def _completion_tokens(message: bytes) -> int:
    return sum(choice["text"].count(" ") for choice in json.loads(message).get("choices", ()))


def _chat_tokens(message: bytes) -> int:
    choices = json.loads(message).get("choices", ())
    return sum((choice["delta"].get("content") or "").count(" ") for choice in choices)


def _anthropic_tokens(message: bytes) -> int:
    return json.loads(message).get("delta", {}).get("text", "").count(" ")


def _kserve_tokens(message: bytes) -> int:
    response = kserve.ModelStreamInferResponse.FromString(message).infer_response
    outputs = zip(response.outputs, response.raw_output_contents, strict=True)
    return sum(raw[4:].count(b" ") for output, raw in outputs if output.name == "text_output")


def _smg_tokens(message: bytes) -> int:
    return len(smg.GenerateResponse.FromString(message).chunk.token_ids)


DIALECTS = {
    "completions": Dialect("/v1/completions", _completion_request, _completion_tokens),
    "chat": Dialect("/v1/chat/completions", _chat_request, _chat_tokens),
    "anthropic": Dialect("/v1/messages", _chat_request, _anthropic_tokens),
    "kserve": Dialect("/inference.GRPCInferenceService/ModelStreamInfer", _kserve_request, _kserve_tokens),
    "smg": Dialect("/trtllm.TrtllmService/Generate", _smg_request, _smg_tokens),
}
