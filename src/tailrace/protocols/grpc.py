"""What a protocol gives the gRPC listener, and our errors as gRPC statuses."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from tailrace.errors import (
    InvalidRequestError,
    ModelNotFoundError,
    NotAllowedError,
    OverloadedError,
    TailraceError,
    UnavailableError,
)

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_HELD_MESSAGE_BYTES = 256 * 2**20
# Of each message, so that big ones can never keep an ordinary request out.
UNCOUNTED_MESSAGE_BYTES = 2**16

Context: TypeAlias = grpc.aio.ServicerContext
Handler = Callable[[Any, Context], Awaitable[Any]]
"""Takes a message, or an async iterator of them. Returns a message, or sends many with `context.write`.

A message may be sent as its bytes. A `TailraceError` becomes the call's status, and a client that
leaves cancels the handler's task.
"""

_STATUSES: list[tuple[type[TailraceError], grpc.StatusCode]] = [
    (InvalidRequestError, grpc.StatusCode.INVALID_ARGUMENT),
    (ModelNotFoundError, grpc.StatusCode.NOT_FOUND),
    (NotAllowedError, grpc.StatusCode.PERMISSION_DENIED),
    (OverloadedError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (UnavailableError, grpc.StatusCode.UNAVAILABLE),
    (TailraceError, grpc.StatusCode.INTERNAL),
]


class GrpcService(NamedTuple):
    descriptor: ServiceDescriptor
    """From any descriptor pool."""
    handlers: Mapping[str, Handler]
    """By method. Those left out are UNIMPLEMENTED."""
    probes: Collection[str] = ()
    """The methods that need no API key."""
    endless: Collection[str] = ()
    """The streams that clients keep open while idle, which a shutdown does not wait for."""
    is_busy: Callable[[], bool] = lambda: False
    """Whether an endless stream has a request whose answer is not yet sent."""


class HeldMessages:
    """The bytes of all the messages that one listener has received and not yet answered.

    Those still arriving cannot be counted: grpcio tells nothing of a message until it is whole.
    """

    size = 0

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        counted = max(0, size - UNCOUNTED_MESSAGE_BYTES)
        if self.size + counted > MAX_HELD_MESSAGE_BYTES:
            raise OverloadedError("Too many large requests are open at once. Try again shortly.")
        self.size += counted
        try:
            yield
        finally:
            self.size -= counted


def status_of(error: TailraceError) -> grpc.StatusCode:
    return next(status for kind, status in _STATUSES if isinstance(error, kind))
