"""The gRPC server: who may call, errors, and the count of open calls, around every service's handlers."""

import asyncio
import socket
import traceback
from collections.abc import AsyncIterator
from typing import Any, cast

import grpc
from google.protobuf.descriptor import FileDescriptor, MethodDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tailrace.errors import ConfigError, InvalidRequestError, TailraceError
from tailrace.protocols.faults import as_told
from tailrace.protocols.grpc import MAX_MESSAGE_BYTES, Context, GrpcService, HeldMessages, status_of
from tailrace.protocols.grpc_turns import WriteTurns
from tailrace.protocols.kserve.grpc import kserve_service
from tailrace.protocols.smg import smg_service
from tailrace.server.api_key import WRONG_KEY, ApiKey
from tailrace.server.grpc_health import health_service
from tailrace.server.grpc_parsing import parse
from tailrace.server.listen import address_of
from tailrace.server.tls import Tls
from tailrace.service import ModelManager

_LAST_WRITES_SECONDS = 1.0
# Clients drop a status whose text, once escaped, is over 8 KiB.
_STATUS_BYTES = 2048
_PASSING = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE)
# gRPC's own retries obey the first, and proxies pass the second on as HTTP's.
_RETRY_HINT = (("grpc-retry-pushback-ms", "1000"), ("retry-after", "1"))
_CALL_HAS_ENDED = (asyncio.CancelledError, grpc.aio.BaseError, asyncio.InvalidStateError)
_OPTIONS = {
    "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 10_000,
    # Or a second server could take the same port, and half of the calls.
    "grpc.so_reuseport": 0,
    # A burst is to meet our queue and its RESOURCE_EXHAUSTED, not gRPC's own smaller one.
    "grpc.server.max_pending_requests": 2**16,
    "grpc.server.max_pending_requests_hard_limit": 2**16,
}


class GrpcListener:
    """Is bound once it is made, on the running event loop."""

    def __init__(
        self, models: ModelManager, key: ApiKey | None, tls: Tls | None, sockets: list[socket.socket]
    ) -> None:
        """gRPC cannot adopt `sockets`, so it closes them and takes their addresses."""
        self._key = key
        self._open_calls = 0
        self._held = HeldMessages()
        self._server = server = grpc.aio.server(options=list(_OPTIONS.items()))
        self._turns = turns = WriteTurns()
        self._services = services = [kserve_service(models, self._held, turns), smg_service(models, turns)]
        services.append(health_service(models, [each.descriptor.full_name for each in services]))
        for service in *services, _reflection_service(services):
            methods = service.descriptor.methods_by_name
            handlers = {name: self._guarded(service, methods[name]) for name in service.handlers}
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service.descriptor.full_name, handlers)]
            )
        for listener in sockets:
            address = address_of(listener)
            listener.close()
            try:
                server.add_insecure_port(address) if tls is None else server.add_secure_port(
                    address, _credentials(tls)
                )
            except RuntimeError:
                raise ConfigError(f"gRPC cannot listen on {address}.") from None
        self.task = asyncio.create_task(self._serve())

    @property
    def is_busy(self) -> bool:
        return self._open_calls > 0 or any(service.is_busy() for service in self._services)

    async def close(self) -> None:
        await self._server.stop(_LAST_WRITES_SECONDS)
        await self.task

    async def _serve(self) -> None:
        await self._server.start()
        await self._server.wait_for_termination()

    def _count_end(self, _: object) -> None:
        self._open_calls -= 1

    def _guarded(self, service: GrpcService, method: MethodDescriptor) -> grpc.RpcMethodHandler:
        handle, kind = service.handlers[method.name], GetMessageClass(method.input_type)
        is_probe = method.name in service.probes
        key = None if is_probe else self._key
        is_counted = method.name not in service.endless
        is_stream = method.client_streaming

        async def answer(context: Context) -> Any:
            self._turns.make_way()
            data = b"" if is_stream else await context.read()
            if data is grpc.aio.EOF:
                raise InvalidRequestError("The call has no message.")
            if is_counted:
                self._open_calls += 1
                # The task goes on until the reply is out. The context's own callbacks make a cycle.
                cast(asyncio.Task[None], asyncio.current_task()).add_done_callback(self._count_end)
            if is_stream:
                return await handle(_Messages(kind, context), context)
            with self._held.holding(len(data)):
                message = await parse(kind, data, is_probe)
                del data
                return await handle(message, context)

        async def guarded(_: object, context: Context) -> Any:
            if key is not None and not _is_admitted(key, context):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_KEY)
            try:
                return await answer(context)
            except _CALL_HAS_ENDED as error:
                _drop_frames(error)
                raise asyncio.CancelledError from None
            except Exception as error:
                status, text = _ending(as_told(error))
            # An abort leaves this frame in a cycle, so by now it must refer to no message and no error.
            await context.abort(status, text, _RETRY_HINT if status in _PASSING else ())

        # A lone message is read as a stream's is. gRPC would take it in before the key is checked, and
        # keep its bytes for as long as the call lasts.
        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(guarded, response_serializer=_serialize)
        return grpc.stream_unary_rpc_method_handler(guarded, response_serializer=_serialize)


class _Messages(AsyncIterator[Message]):
    """Unlike a generator, it does not keep one message while it waits for the next."""

    def __init__(self, kind: type[Message], context: Context) -> None:
        self._kind = kind
        self._context = context

    async def __anext__(self) -> Message:
        if (data := await self._context.read()) is grpc.aio.EOF:
            raise StopAsyncIteration
        return await parse(self._kind, data)


def _ending(error: TailraceError) -> tuple[grpc.StatusCode, str]:
    return status_of(error), str(error).encode(errors="replace")[:_STATUS_BYTES].decode(errors="ignore")


def _drop_frames(error: BaseException) -> None:
    """A TaskGroup leaves its errors in cycles, where their frames would keep the call's messages."""
    group = error.__context__
    for each in (group, *group.exceptions) if isinstance(group, ExceptionGroup) else (error,):
        traceback.clear_frames(each.__traceback__)
        each.__traceback__ = None


def _is_admitted(key: ApiKey, context: Context) -> bool:
    metadata = dict(context.invocation_metadata() or ())
    return key.admits(*(str(metadata.get(name, "")).encode() for name in ("authorization", "x-api-key")))


def _serialize(message: Message | bytes) -> bytes:
    return message if isinstance(message, bytes) else message.SerializeToString()


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    authorities = None if tls.client_authorities is None else tls.client_authorities.read_bytes()
    pair = tls.key.read_bytes(), tls.certificate.read_bytes()
    return grpc.ssl_server_credentials([pair], authorities, require_client_auth=authorities is not None)


def _reflection_service(services: list[GrpcService]) -> GrpcService:
    own = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
    descriptors = [own, *(service.descriptor for service in services)]
    pool = DescriptorPool()

    def add(file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            add(dependency)
        pool.AddSerializedFile(file.serialized_pb)

    for descriptor in descriptors:
        add(descriptor.file)
    servicer = reflection.aio.ReflectionServicer([each.full_name for each in descriptors], pool)

    async def reflect(requests: AsyncIterator[Message], context: Context) -> None:
        async for response in servicer.ServerReflectionInfo(requests, context):
            await context.write(response)

    return GrpcService(own, {"ServerReflectionInfo": reflect}, endless=["ServerReflectionInfo"])
