"""Accepts the connections of every listener, and watches what each takes: descriptors, memory and time.

The event loop's own servers accept until the descriptors run out, and then reset whoever comes.
"""

import asyncio
import errno
import socket
import ssl
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol, cast

from tailrace.server.holdings import Holding, RareWarning
from tailrace.server.listen import at_the_limit, descriptors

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

_on_spare_descriptors: dict["Connection", None] = {}  # Of all listeners, the oldest first.
_warn = RareWarning()


class _TcpInfo(NamedTuple):
    unacknowledged_segments: int
    silent_ms: int
    acknowledged_bytes: int
    received_bytes: int
    unsent_bytes: int


class Peer(Protocol):
    """An asyncio protocol that tells its `Connection` when it is `opened` and `closed`."""

    def sweep(self, now: float) -> None:
        """Called every few seconds, to call `Connection.hold` and to end what has waited too long."""


class Connection:
    def __init__(self, client: socket.socket, acceptor: "Acceptor", *, is_spare: bool) -> None:
        self.accepted_at = time.monotonic()
        self.peer: Peer | None = None
        self.transport: asyncio.Transport | None = None
        self._socket = client
        self._acceptor = acceptor
        self._is_tls = acceptor.tls is not None
        self._holding = Holding(self.abort)
        self._progress = 0
        self._stalled_since: float | None = None
        acceptor.connections.add(self)
        if is_spare:
            _on_spare_descriptors[self] = None
            descriptors.lent += acceptor.descriptors_each
        else:
            descriptors.taken += acceptor.descriptors_each

    def is_over_limit(self) -> bool:
        """Whether only probes may be served here. That ends as soon as there is room for this connection."""
        if self not in _on_spare_descriptors:
            return False
        if not descriptors.has_room(count := self._acceptor.descriptors_each):
            return True
        del _on_spare_descriptors[self]
        descriptors.lent -= count
        descriptors.taken += count
        return False

    def opened(self, transport: asyncio.Transport, peer: Peer) -> None:
        self.transport, self.peer = transport, peer

    def hold(self, size: int, *, is_waiting: bool) -> None:
        """`size` is what the protocol holds, to which this adds the transport's memory."""
        unsent = 0 if self.transport is None else self.transport.get_write_buffer_size()
        is_stalled = self._stalled_since is not None
        if self._is_tls:
            size += _TLS_BYTES + _HIDDEN_UNSENT_BYTES * is_stalled
        self._holding.set(size + _PLAIN_BYTES + unsent, is_waiting=is_stalled or (is_waiting and not unsent))

    def abort(self) -> None:
        """Drops what is unsent, in the kernel too."""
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
        self._holding.release()
        self.transport = self.peer = None
        if self in _on_spare_descriptors:
            del _on_spare_descriptors[self]
            descriptors.lent -= self._acceptor.descriptors_each
        else:
            descriptors.taken -= self._acceptor.descriptors_each

    def sweep(self, now: float) -> None:
        """Progress is what the client has acknowledged, which the kernel counts at no cost to a token."""
        if self.transport is None or self.peer is None:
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
        self.peer.sweep(now)

    def has_had_its_turn(self, now: float) -> bool:
        """The kernel's clock includes the time in the backlog, so a crowd of silent clients clears fast."""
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
        make_peer: Callable[[Connection], Peer],
        descriptors_each: int,
    ) -> None:
        """`descriptors_each` counts a connection's own, and those that serving it opens."""
        self.tls = tls
        self.descriptors_each = descriptors_each
        self.connections: set[Connection] = set()
        self._sockets = sockets
        self._make_peer = make_peer
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        for listener in self._sockets:
            listener.setblocking(False)
            self._listen(listener)
        self._tasks.add(self._loop.create_task(self._sweep()))

    def stop(self) -> None:
        """Leaves the open connections open."""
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
        """What the kernel has taken still goes out."""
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
            is_spare = not descriptors.has_room(self.descriptors_each)
            if is_spare and not descriptors.can_lend(self.descriptors_each):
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
                cause = at_the_limit() if error.errno == errno.EMFILE else f"{error.strerror}."
                _warn(f"{cause} New connections wait")
                return self._pause(listener)
            if is_spare:
                _warn(f"{at_the_limit()} Requests on further ones are refused, and probes still answered")
            connection = Connection(client, self, is_spare=is_spare)
            self._tasks.add(task := self._loop.create_task(self._open(client, connection)))
            task.add_done_callback(partial(self._after_opening, connection))

    async def _open(self, client: socket.socket, connection: Connection) -> None:
        with suppress(OSError):  # The client left, or its TLS handshake failed.
            connection.hold(0, is_waiting=True)
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: cast(asyncio.Protocol, self._make_peer(connection)), client, ssl=self.tls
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
    """Whether any will be free on the event loop's next round."""
    now = time.monotonic()
    done = [each for each in _on_spare_descriptors if each.has_had_its_turn(now)]
    for connection in done:
        connection.abort()
    return bool(done)
