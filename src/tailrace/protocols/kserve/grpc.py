"""The methods of `inference.GRPCInferenceService`."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc

from tailrace.protocols.errors import as_told
from tailrace.protocols.grpc import MAX_MESSAGE_BYTES, Context, GrpcService, Handler, Received, WriteTurns
from tailrace.protocols.kserve import catalog
from tailrace.protocols.kserve import catalog as repository
from tailrace.protocols.kserve.grpc_messages import (
    ResponseEncoder,
    error_response,
    read_parameters,
    read_request,
)
from tailrace.protocols.kserve.request import MAX_ID_LENGTH
from tailrace.protocols.kserve.runs import start_run
from tailrace.protocols.kserve.schema import SERVICE, message_class
from tailrace.protocols.offload import pool_for, run_on
from tailrace.service import ModelManager
from tailrace.types import require_neutral

# At either limit the stream is not read, and gRPC's flow control holds the client back.
MAX_OPEN_REQUESTS = 256
MAX_OPEN_BYTES = MAX_MESSAGE_BYTES


class InferStream:
    def __init__(self, models: ModelManager, turns: WriteTurns, context: Context) -> None:
        self._models = models
        self._turns = turns
        self._context = context
        self._writing = asyncio.Lock()  # gRPC takes one write at a time.
        self._open_requests = 0
        self._open_bytes = 0
        self._one_has_ended = asyncio.Event()

    @property
    def is_busy(self) -> bool:
        return self._open_requests > 0

    async def serve(self, messages: AsyncIterator[Received]) -> None:
        """Returns once the client has sent its last request and all are answered."""
        try:
            async with asyncio.TaskGroup() as tasks:
                async for received in messages:
                    self._open_requests += 1
                    self._open_bytes += received.size
                    task = tasks.create_task(self._answer(received.message, received.size))
                    task.add_done_callback(received.release)
                    while self._open_requests >= MAX_OPEN_REQUESTS or self._open_bytes >= MAX_OPEN_BYTES:
                        self._one_has_ended.clear()
                        await self._one_has_ended.wait()
        except ExceptionGroup as group:  # The listener goes by the kind of error.
            raise group.exceptions[0] from None

    async def _answer(self, message: Any, size: int) -> None:
        try:
            if (problem := await self._try(message, size)) is not None:
                async with self._writing:
                    await self._context.write(error_response(message.id[:MAX_ID_LENGTH], problem))
        finally:
            self._open_requests -= 1
            self._open_bytes -= size
            self._one_has_ended.set()

    async def _try(self, message: Any, size: int) -> str | None:
        """What went wrong, if the fault is this request's and not the stream's."""
        try:
            await self._send_responses(message, size)
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise
        except Exception as error:
            return str(as_told(error))
        return None

    async def _send_responses(self, message: Any, size: int) -> None:
        run = await start_run(self._models, partial(read_request, message, "if_asked"), size, copies=0)
        try:
            encoder = ResponseEncoder(run, is_raw=bool(message.raw_input_contents), is_in_stream=True)
            writing, write, pool = self._writing, self._context.write, pool_for(run.size)
            while True:
                await run.wait()
                whole = None if run.is_streaming else await run_on(pool, encoder.next_response)
                async with writing:
                    await (turn := self._turns.ask())
                    # Read only once it is our turn, so that a slow client gets fewer and longer responses.
                    if response := whole or encoder.next_response():
                        await write(response)
                    self._turns.end(turn)
                if run.is_done:
                    return
        finally:
            run.stop()


def kserve_service(models: ModelManager, turns: WriteTurns) -> GrpcService:
    methods = _Methods(models, turns)
    probes: dict[str, Handler] = {
        "ServerLive": methods.server_live,
        "ServerReady": methods.server_ready,
        "ModelReady": methods.model_ready,
    }
    others: dict[str, Handler] = {
        "ServerMetadata": methods.server_metadata,
        "ModelMetadata": methods.model_metadata,
        "ModelConfig": methods.model_config,
        "ModelInfer": methods.infer,
        "ModelStreamInfer": methods.stream_infer,
        "RepositoryIndex": methods.index,
        "RepositoryModelLoad": methods.load,
        "RepositoryModelUnload": methods.unload,
    }
    return GrpcService(
        SERVICE,
        probes | others,
        probes=list(probes),
        endless=["ModelStreamInfer"],
        is_busy=methods.is_streaming,
    )


class _Methods:
    def __init__(self, models: ModelManager, turns: WriteTurns) -> None:
        self._models = models
        self._turns = turns
        self._streams: set[InferStream] = set()

    def is_streaming(self) -> bool:
        return any(stream.is_busy for stream in self._streams)

    async def server_live(self, request: Any, context: Context) -> Any:
        return message_class("ServerLiveResponse")(live=True)

    async def server_ready(self, request: Any, context: Context) -> Any:
        return message_class("ServerReadyResponse")(ready=not catalog.why_unready(self._models))

    async def model_ready(self, request: Any, context: Context) -> Any:
        is_ready = catalog.model_readiness(self._models, request.name, request.version)
        return message_class("ModelReadyResponse")(ready=bool(is_ready))

    async def server_metadata(self, request: Any, context: Context) -> Any:
        return message_class("ServerMetadataResponse")(**catalog.server_metadata())

    async def model_metadata(self, request: Any, context: Context) -> Any:
        model = catalog.find_model(self._models, request.name, request.version)
        return message_class("ModelMetadataResponse")(**catalog.model_metadata(model))

    async def model_config(self, request: Any, context: Context) -> Any:
        model = catalog.find_model(self._models, request.name, request.version)
        return message_class("ModelConfigResponse")(config=catalog.model_config(model))

    async def infer(self, request: Any, context: Context) -> bytes:
        decode = partial(read_request, request, "refused")
        run = await start_run(self._models, decode, request.ByteSize(), copies=0)
        try:
            encoder = ResponseEncoder(run, is_raw=bool(request.raw_input_contents), is_in_stream=False)
            await run.wait()
            return await run_on(pool_for(run.size), encoder.next_response)
        finally:
            run.stop()

    async def stream_infer(self, requests: AsyncIterator[Received], context: Context) -> None:
        self._streams.add(stream := InferStream(self._models, self._turns, context))
        try:
            await stream.serve(requests)
        finally:
            self._streams.remove(stream)

    async def index(self, request: Any, context: Context) -> Any:
        require_neutral("repository_name", request.repository_name, "")
        return message_class("RepositoryIndexResponse")(models=repository.index(self._models, request.ready))

    async def load(self, request: Any, context: Context) -> Any:
        require_neutral("repository_name", request.repository_name, "")
        await repository.load(self._models, request.model_name, read_parameters(request.parameters))
        return message_class("RepositoryModelLoadResponse")()

    async def unload(self, request: Any, context: Context) -> Any:
        require_neutral("repository_name", request.repository_name, "")
        await repository.unload(self._models, request.model_name, read_parameters(request.parameters))
        return message_class("RepositoryModelUnloadResponse")()
