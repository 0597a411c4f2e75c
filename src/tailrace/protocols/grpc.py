"""What a protocol gives the gRPC listener, and our errors as gRPC statuses.

grpcio handles what has completed in order, and accepts one call at a time. So each new call waits behind
every write under way: with a thousand of them, a dozen calls get in each second. Here few are under way.
A stream reads its tokens only once it has its turn, so those that came meanwhile share a message.
"""

import asyncio
import time
from collections import deque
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

WRITES_AT_ONCE = 16
WRITES_WHILE_CALLS_ARRIVE = 1
NEXT_CALL_SECONDS = 0.003
# A write that takes longer is waiting for its client, and is in nobody's way.
LONGEST_TURN_SECONDS = 0.005

Turn = asyncio.Future[None]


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


class WriteTurns:
    """Shared by the streams of one listener, first come, first served."""

    def __init__(self) -> None:
        self._waiting: deque[Turn] = deque()
        self._deadlines: dict[Turn, float] = {}  # Of those under way, the oldest first.
        self._way_made_until = 0.0
        self._is_timer_set = False

    def make_way(self) -> None:
        """A call has been accepted, and more may be behind it."""
        self._way_made_until = time.monotonic() + NEXT_CALL_SECONDS

    def ask(self) -> Turn:
        """To be awaited. One that is never ended, as when its client leaves, runs out."""
        turn: Turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._admit()
        return turn

    def end(self, turn: Turn) -> None:
        self._deadlines.pop(turn, None)
        if self._waiting:
            self._admit()

    def _admit(self) -> None:
        now, deadlines = time.monotonic(), self._deadlines
        while deadlines and deadlines[oldest := next(iter(deadlines))] <= now:
            del deadlines[oldest]
        limit = WRITES_WHILE_CALLS_ARRIVE if now < self._way_made_until else WRITES_AT_ONCE
        while self._waiting and len(deadlines) < limit:
            if not (turn := self._waiting.popleft()).cancelled():
                deadlines[turn] = now + LONGEST_TURN_SECONDS
                turn.set_result(None)
        if self._waiting and not self._is_timer_set:
            self._is_timer_set = True
            asyncio.get_running_loop().call_later(LONGEST_TURN_SECONDS, self._look_again)

    def _look_again(self) -> None:
        self._is_timer_set = False
        self._admit()
