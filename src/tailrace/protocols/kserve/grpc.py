"""The methods of `inference.GRPCInferenceService`."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from tailrace.protocols.grpc import Context, GrpcService, Handler, Received
from tailrace.protocols.grpc_turns import WriteTurns
from tailrace.protocols.kserve import catalog, repository
from tailrace.protocols.kserve.grpc_messages import ResponseEncoder, read_parameters, read_request
from tailrace.protocols.kserve.grpc_stream import InferStream
from tailrace.protocols.kserve.inference import start_run
from tailrace.protocols.kserve.schema import SERVICE, message_class
from tailrace.protocols.offload import pool_for, run_on
from tailrace.service import ModelManager
from tailrace.types import require_neutral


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
