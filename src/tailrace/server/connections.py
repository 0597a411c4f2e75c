"""Accepts every listener's connections, and limits what each takes: file descriptors, memory and time.

A connection's buffers are already allocated when we learn of them, so they cannot be refused. Instead, when
idle and slow clients together hold too much, those that have held the most for longest are disconnected.
A new, small request is therefore never the one evicted.

asyncio's own servers are not used: they accept until the descriptors run out, and then reset new clients.
"""

import asyncio
import errno
import logging
import math
import socket
import ssl
import struct
import sys
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol, cast

from tailrace.host import format_bytes, return_free_memory
from tailrace.memory import budget
from tailrace.protocols.offload import big_work
from tailrace.server.listen import fd_budget, fd_limit_message

logger = logging.getLogger(__name__)

# The share of the request memory budget that idle and slow clients may hold.
_IDLE_SHARE = 1 / 4
# Half of what the budget keeps for small requests, for when large ones have taken all the rest.
_IDLE_SHARE_WHEN_FULL = 1 / 16
# Evicting a little more than is needed spares us a sort at every new connection.
_LEFT_AFTER_EVICTION = 7 / 8
# Past this, only size counts, so that an idle stream does not go before a client that hoards megabytes.
_OLDEST_SECONDS = 5
# Below this, only age counts, so that a new connection does not go before older and smaller ones.
_ORDINARY_BYTES = 2**17
_WARNING_SECONDS = 10
_TRIM_DELAY_SECONDS = 0.05
_LARGE_BYTES = 2**18
_TRIM_THRESHOLD_BYTES = 2**24

_reservation = budget.reserve()
_waiting_since: dict["ConnectionMemory", float] = {}
_waiting_bytes = 0
_freed_bytes = 0

STALLED_CLIENT_SECONDS = 60.0

_SWEEPS_IN_A_STALL = 30
_PLAIN_BYTES = 2**13
_TLS_BYTES = 2**16
# Under TLS the transport does not tell of the encrypted bytes that wait in the transport beneath it.
_HIDDEN_UNSENT_BYTES = 2**17
# A connection on a spare descriptor gives it up to the next at this age, or sooner if it has sent nothing.
_SPARE_SECONDS = 1.0
_SPARE_SILENCE_MS = 250
_ACCEPT_AGAIN_SECONDS = 0.02
_ACCEPTS_AT_ONCE = 128
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
# The fields of Linux's `struct tcp_info` that `_TcpInfo` names.
_TCP_INFO = struct.Struct("=24xI24xI64xQQ8xI")

_on_spare_descriptors: dict["Connection", None] = {}  # Across all listeners, oldest first.


class RateLimitedWarning:
    """Logs at most once in `_WARNING_SECONDS`."""

    _last = -math.inf

    def __call__(self, text: str) -> None:
        if (now := time.monotonic()) - self._last >= _WARNING_SECONDS:
            self._last = now
            logger.warning("%s", text)


_warn = RateLimitedWarning()


class ConnectionMemory:
    """What one connection or gRPC call holds outside any handler. For the event loop's thread only."""

    __slots__ = ("_evict", "_siblings", "_size")

    def __init__(self, evict: Callable[[], None], siblings: Sized = ()) -> None:
        """`siblings` are the calls on its connection. The more there are, the sooner each is evicted."""
        self._siblings = siblings
        self._evict: Callable[[], None] | None = evict
        self._size = 0

    def set(self, size: int, *, is_waiting: bool) -> None:
        """`is_waiting` says that no request is making progress here. This may evict any such holder."""
        global _waiting_bytes
        if self._evict is None:
            return
        before = self._size if self in _waiting_since else 0
        if size != self._size:
            _reservation.resize(_reservation.size + size - self._size, force=True)
            self._size = size
        if is_waiting:
            _waiting_since.setdefault(self, time.monotonic())
            _waiting_bytes += size - before
            if size > before:
                _evict_excess()
        else:
            _waiting_since.pop(self, None)
            _waiting_bytes -= before

    def release(self) -> None:
        """Later calls of `set` do nothing."""
        note_freed(self._size)
        self.set(0, is_waiting=False)
        self._evict = None


def note_freed(size: int) -> None:
    """Trims the heap after large frees. glibc would keep them in an arena that other threads do not use."""
    global _freed_bytes
    if size >= _LARGE_BYTES:
        _freed_bytes += size
        if _freed_bytes >= _TRIM_THRESHOLD_BYTES:
            _freed_bytes = 0
            # Shortly, since the caller's own frames still refer to it.
            asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, big_work.submit, return_free_memory)


def _evict_excess() -> None:
    most = budget.limit * (_IDLE_SHARE_WHEN_FULL if budget.used > budget.largest else _IDLE_SHARE)
    if _waiting_bytes <= most:
        return
    _warn(
        f"Idle, slow and unread connections hold over {format_bytes(int(most))}, their share of the memory "
        "for requests. Closing those that hold the most"
    )
    now = time.monotonic()

    def byte_seconds(memory: ConnectionMemory) -> float:
        seconds = 1 + min(now - _waiting_since[memory], _OLDEST_SECONDS)
        return max(memory._size, _ORDINARY_BYTES) * max(1, len(memory._siblings)) * seconds

    for memory in sorted(_waiting_since, key=byte_seconds, reverse=True):
        if _waiting_bytes <= most * _LEFT_AFTER_EVICTION:
            break
        if evict := memory._evict:
            memory.release()
            evict()


class _TcpInfo(NamedTuple):
    unacknowledged_segments: int
    silent_ms: int
    acknowledged_bytes: int
    received_bytes: int
    unsent_bytes: int


class ClientProtocol(Protocol):
    """An asyncio protocol that tells its `Connection` when it is `opened` and `closed`."""

    def sweep(self, now: float) -> None:
        """Called periodically, to call `Connection.report_memory` and to end what has waited too long."""


class Connection:
    def __init__(self, client: socket.socket, acceptor: "Acceptor", *, is_spare: bool) -> None:
        self.accepted_at = time.monotonic()
        self.protocol: ClientProtocol | None = None
        self.transport: asyncio.Transport | None = None
        self._socket = client
        self._acceptor = acceptor
        self._is_tls = acceptor.tls is not None
        self._memory = ConnectionMemory(self.abort)
        self._progress = 0
        self._stalled_since: float | None = None
        acceptor.connections.add(self)
        if is_spare:
            _on_spare_descriptors[self] = None
            fd_budget.lent += acceptor.fds_per_connection
        else:
            fd_budget.taken += acceptor.fds_per_connection

    def is_over_limit(self) -> bool:
        """Whether only probes may be served here. That ends as soon as there is room for this connection."""
        if self not in _on_spare_descriptors:
            return False
        if not fd_budget.has_room(count := self._acceptor.fds_per_connection):
            return True
        del _on_spare_descriptors[self]
        fd_budget.lent -= count
        fd_budget.taken += count
        return False

    def opened(self, transport: asyncio.Transport, protocol: ClientProtocol) -> None:
        self.transport, self.protocol = transport, protocol

    def report_memory(self, size: int, *, is_waiting: bool) -> None:
        """`size` is what the protocol holds, to which this adds the transport's memory."""
        unsent = 0 if self.transport is None else self.transport.get_write_buffer_size()
        is_stalled = self._stalled_since is not None
        if self._is_tls:
            size += _TLS_BYTES + _HIDDEN_UNSENT_BYTES * is_stalled
        self._memory.set(size + _PLAIN_BYTES + unsent, is_waiting=is_stalled or (is_waiting and not unsent))

    def abort(self) -> None:
        """Resets the connection and drops unsent data, including the kernel's."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            if self.transport is None:  # This fails the TLS handshake.
                self._socket.shutdown(socket.SHUT_RDWR)
        if self.transport is not None:
            self.transport.abort()

    def closed(self) -> None:
        if self not in self._acceptor.connections:
            return
        self._acceptor.connections.remove(self)
        self._memory.release()
        self.transport = self.protocol = None
        if self in _on_spare_descriptors:
            del _on_spare_descriptors[self]
            fd_budget.lent -= self._acceptor.fds_per_connection
        else:
            fd_budget.taken -= self._acceptor.fds_per_connection

    def sweep(self, now: float) -> None:
        """Progress is what the client has acknowledged, which the kernel counts at no cost to a token."""
        if self.transport is None or self.protocol is None:
            return
        progress = unsent = self.transport.get_write_buffer_size()
        if (unsent or self._is_tls) and (info := self._tcp_info()):
            unsent += info.unsent_bytes + info.unacknowledged_segments
            progress = info.acknowledged_bytes
        if not unsent or progress != self._progress:
            self._progress, self._stalled_since = progress, None
        elif self._stalled_since is None:
            self._stalled_since = now
        elif now - self._stalled_since >= STALLED_CLIENT_SECONDS:
            return self.abort()
        self.protocol.sweep(now)

    def has_used_its_time(self, now: float) -> bool:
        """The kernel's idle time includes the wait in the backlog, so silent clients are cleared quickly."""
        if now - self.accepted_at >= _SPARE_SECONDS:
            return True
        info = self._tcp_info()
        return info is not None and not info.received_bytes and info.silent_ms >= _SPARE_SILENCE_MS

    def _tcp_info(self) -> _TcpInfo | None:
        if sys.platform == "linux":
            with suppress(OSError, struct.error):
                info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                return _TcpInfo(*_TCP_INFO.unpack(info))
        return None


class Acceptor:
    def __init__(
        self,
        sockets: list[socket.socket],
        tls: ssl.SSLContext | None,
        make_protocol: Callable[[Connection], ClientProtocol],
        fds_per_connection: int,
    ) -> None:
        """`fds_per_connection` counts the client's socket and any that are opened to serve it."""
        self.tls = tls
        self.fds_per_connection = fds_per_connection
        self.connections: set[Connection] = set()
        self._sockets = sockets
        self._make_protocol = make_protocol
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        for listener in self._sockets:
            listener.setblocking(False)
            self._listen(listener)
        self._tasks.add(self._loop.create_task(self._sweep()))

    def stop(self) -> None:
        """Stops accepting. Existing connections stay open."""
        for listener in self._sockets:
            if listener.fileno() >= 0:
                self._loop.remove_reader(listener.fileno())
                listener.close()
        for task in self._tasks:
            task.cancel()

    @property
    def has_unsent(self) -> bool:
        return any(each.transport and each.transport.get_write_buffer_size() for each in self.connections)

    def close_all(self) -> None:
        """Data already handed to the kernel is still sent."""
        for connection in list(self.connections):
            if connection.transport is not None:
                connection.transport.abort()

    def _listen(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _pause(self, listener: socket.socket) -> None:
        """Clients wait in the backlog meanwhile."""
        self._loop.remove_reader(listener.fileno())
        self._loop.call_later(_ACCEPT_AGAIN_SECONDS, self._listen, listener)

    def _accept(self, listener: socket.socket) -> None:
        for accepted in range(_ACCEPTS_AT_ONCE):
            is_spare = not fd_budget.has_room(self.fds_per_connection)
            if is_spare and not fd_budget.can_lend(self.fds_per_connection):
                # Only on the first round do we know that somebody is waiting.
                if not accepted and not _free_spare_descriptors():
                    self._pause(listener)
                return
            try:
                client, _ = listener.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                cause = fd_limit_message() if error.errno == errno.EMFILE else f"{error.strerror}."
                _warn(f"{cause} New connections wait")
                return self._pause(listener)
            if is_spare:
                _warn(f"{fd_limit_message()} Requests on further ones are refused, and probes still answered")
            connection = Connection(client, self, is_spare=is_spare)
            self._tasks.add(task := self._loop.create_task(self._open(client, connection)))
            task.add_done_callback(partial(self._after_opening, connection))

    async def _open(self, client: socket.socket, connection: Connection) -> None:
        with suppress(OSError):  # The client left, or its TLS handshake failed.
            connection.report_memory(0, is_waiting=True)
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: cast(asyncio.Protocol, self._make_protocol(connection)), client, ssl=self.tls
            )

    def _after_opening(self, connection: Connection, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if connection.transport is None:
            connection.closed()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(STALLED_CLIENT_SECONDS / _SWEEPS_IN_A_STALL)
            now = time.monotonic()
            for connection in list(self.connections):
                connection.sweep(now)


def _free_spare_descriptors() -> bool:
    """Closes the over-limit connections that have used up their time. Returns whether there were any."""
    now = time.monotonic()
    done = [each for each in _on_spare_descriptors if each.has_used_its_time(now)]
    for connection in done:
        connection.abort()
    return bool(done)
