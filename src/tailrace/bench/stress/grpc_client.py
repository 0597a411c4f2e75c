"""The calls of a stress run over KServe and SMG."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from smg_grpc_proto.generated import trtllm_service_pb2 as smg

from tailrace.bench.errors import RefusedError, RequestFailedError
from tailrace.bench.load import Reply
from tailrace.bench.stress.deployment import Deployment
from tailrace.bench.stress.http_client import Request
from tailrace.errors import TRY_AGAIN
from tailrace.protocols.kserve.schema import SERVICE, message_class

_InferRequest, _InferResponse = message_class("ModelInferRequest"), message_class("ModelStreamInferResponse")
_INFER = f"/{SERVICE.full_name}/ModelInfer"


class GrpcClient:
    """Must be created on the running event loop."""

    def __init__(self, deployment: Deployment, address: str) -> None:
        self._model, self._metadata = deployment.model, tuple(deployment.credentials.items())
        options = [("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
        if deployment.root.startswith("https:"):
            self._channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(), options)
        else:
            self._channel = grpc.aio.insecure_channel(address, options)
        self._infer = self._channel.stream_stream(
            f"/{SERVICE.full_name}/ModelStreamInfer",
            _InferRequest.SerializeToString,
            _InferResponse.FromString,
        )
        self._generate = self._channel.unary_stream(
            "/trtllm.TrtllmService/Generate",
            smg.GenerateRequest.SerializeToString,
            smg.GenerateResponse.FromString,
        )

    async def close(self) -> None:
        await self._channel.close()

    async def kserve(self, request: Request, on_piece: Callable[[], None]) -> Reply:
        parameters: dict[str, Any] = {"stream": {"bool_param": True}, "seed": {"int64_param": request.seed}}
        parameters["max_tokens"] = {"int64_param": request.max_tokens}
        if request.regex:
            parameters["guided_regex"] = {"string_param": request.regex}
        else:
            parameters["ignore_eos"] = {"bool_param": True}
        text = {"bytes_contents": [request.text.encode()]}
        tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1], "contents": text}
        message = _InferRequest(model_name=self._model, parameters=parameters, inputs=[tensor])
        arrivals, pieces, counts = [], [], None
        with _open(self._infer(iter([message]), metadata=self._metadata)) as call:
            async for each in call:
                if each.error_message:  # Within a stream, an error has no status.
                    is_refusal = each.error_message.endswith(TRY_AGAIN)
                    raise RefusedError(None) if is_refusal else RequestFailedError(each.error_message)
                arrivals.append(time.perf_counter())
                outputs, given = each.infer_response.outputs, each.infer_response.parameters
                pieces += [
                    b"".join(out.contents.bytes_contents) for out in outputs if out.name == "text_output"
                ]
                if given["triton_final_response"].bool_param:
                    counts = given["prompt_tokens"].int64_param, given["completion_tokens"].int64_param
                on_piece()
        return _reply(counts, arrivals, b"".join(pieces).decode(errors="replace"))

    def sender_of_padding(self, size: int) -> Callable[[], Awaitable[None]]:
        """Its calls send a small request with `size` bytes in a parameter that changes nothing."""
        tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
        message = _InferRequest(
            model_name=self._model,
            parameters={"user": {"string_param": "u" * size}},
            inputs=[tensor | {"contents": {"bytes_contents": [b"Hello"]}}],
        ).SerializeToString()
        infer = self._channel.unary_unary(_INFER)

        async def send() -> None:
            with _open(infer(message, metadata=self._metadata)) as call:
                await call

        return send

    async def send_nothing(self) -> None:
        """Opens a call that needs a message, and waits for the server to end it."""
        with _open(self._channel.stream_unary(_INFER)(metadata=self._metadata)) as call:
            if await call.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                await call

    async def smg(self, request: Request, on_piece: Callable[[], None]) -> Reply:
        message = smg.GenerateRequest(
            request_id=f"stress-{request.seed}",
            tokenized={"input_token_ids": request.ids},
            sampling_config={"seed": request.seed},
            max_tokens=request.max_tokens,
            streaming=True,
            ignore_eos=not request.regex,
            guided_decoding=request.regex and {"guide_type": "GUIDE_TYPE_REGEX", "guide": request.regex},
        )
        arrivals, counts = [], None
        with _open(self._generate(message, metadata=self._metadata)) as call:
            async for each in call:
                if each.HasField("complete"):
                    counts = each.complete.prompt_tokens, each.complete.completion_tokens
                else:
                    arrivals.append(time.perf_counter())
                    on_piece()
        return _reply(counts, arrivals, None)


@contextmanager
def _open(call: Any) -> Iterator[Any]:
    try:
        yield call
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise RefusedError(error.trailing_metadata().get("retry-after")) from None
        raise RequestFailedError(f"{error.code().name}: {error.details()!s:.300}") from None
    finally:
        call.cancel()


def _reply(counts: tuple[int, int] | None, arrivals: list[float], text: str | None) -> Reply:
    if counts is None:
        raise RequestFailedError("The stream ended before its last message.")
    return Reply(input_tokens=counts[0], output_tokens=counts[1], arrivals=arrivals, text=text)
