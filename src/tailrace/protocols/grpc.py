"""What a protocol gives the gRPC listener, and our errors as gRPC statuses."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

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
from tailrace.memory import Reservation

MAX_MESSAGE_BYTES = 32 * 2**20


class SilentClientError(TailraceError):
    """A message did not arrive in time."""


class TurnedOffError(TailraceError):
    """The server was started without this method."""


class Context(Protocol):
    def metadata(self, name: str) -> str | bytes | None:
        """The client's."""

    async def write(self, message: Any) -> None:
        """One at a time. Waits while the client is not reading, and is cancelled if that lasts."""


class Received:
    """A client's message, and the memory that is reserved for it until `release`."""

    def __init__(self, reservation: Reservation) -> None:
        self.reservation = reservation
        self.message: Any = None
        self.size = 0
        self.on_release: Callable[[], None] | None = None

    def release(self, _: object = None) -> None:
        """Can be a task's done callback."""
        self.message = None
        self.reservation.release()
        on_release, self.on_release = self.on_release, None
        if on_release is not None:
            on_release()


Handler = Callable[[Any, Context], Awaitable[Any]]
"""Takes a message, or an async iterator of `Received`, each of which it must release.

Returns a message, or sends many with `context.write`. A message may be sent as its bytes. A `TailraceError`
becomes the call's status, and a client that leaves cancels the handler's task.
"""

_STATUSES: list[tuple[type[TailraceError], grpc.StatusCode]] = [
    (InvalidRequestError, grpc.StatusCode.INVALID_ARGUMENT),
    (ModelNotFoundError, grpc.StatusCode.NOT_FOUND),
    (NotAllowedError, grpc.StatusCode.PERMISSION_DENIED),
    (OverloadedError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (UnavailableError, grpc.StatusCode.UNAVAILABLE),
    (TurnedOffError, grpc.StatusCode.UNIMPLEMENTED),
    (SilentClientError, grpc.StatusCode.DEADLINE_EXCEEDED),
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


def status_of(error: TailraceError) -> grpc.StatusCode:
    return next(status for kind, status in _STATUSES if isinstance(error, kind))
