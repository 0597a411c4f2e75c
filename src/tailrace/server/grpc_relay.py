"""A proxy in front of grpcio that reads HTTP/2 frame headers, to enforce limits that grpcio lacks.

grpcio reports nothing about a message until it is complete, or about a client that has stopped reading, and
it accepts connections without limit. So it listens on a private socket, and clients connect to this relay.
The frames reveal each message's size while flow control still holds back the rest of it. grpcio does
everything else: the relay only adds one header to each call, and resets the calls that must end.
"""

import asyncio
import secrets
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import cast

from tailrace.server import connections
from tailrace.server.connections import Connection, ConnectionMemory

MAX_FRAME_BYTES = 2**14
CALL_ID_HEADER = "tailrace-call"
CALL_BYTES = 28 * 2**10
"""The memory that grpcio and our task use for an open call."""
FDS_PER_CONNECTION = 3
"""The client's socket, and both ends of the one to grpcio."""

_CONNECTION_BYTES = 24 * 2**10
_QUEUED_CALLS = 64
# A call that grpcio has dropped without our seeing it must not keep its place in the queue for ever.
_QUEUED_SECONDS = 1.0
_MAX_COPIED_BYTES = 2**12
_PREFACE_BYTES = 24
_FRAME_HEAD = struct.Struct(">IBI")  # The length and the type share the first number.
_MESSAGE_PREFIX = struct.Struct(">?I")  # Whether it is compressed, and its size.
_STREAM_ID_MASK = 2**31 - 1
_DATA, _HEADERS, _RST_STREAM, _CONTINUATION = 0, 1, 3, 9
_END_STREAM, _END_HEADERS, _PADDED = 1, 4, 8
_CANCEL = 8
_ENHANCE_YOUR_CALM = 11  # Clients report it as RESOURCE_EXHAUSTED.
# An HPACK literal that enters no table, so the client's own compression is undisturbed.
_CALL_ID_FIELD = b"\0%c%b" % (len(CALL_ID_HEADER), CALL_ID_HEADER.encode())


class CallRegistry:
    """Maps a call in grpcio to its `Stream` here, by a secret id that the relay adds to the call's headers.

    A client that connects to the private socket directly has no valid id.

    grpcio delivers calls one at a time, and keeps even an evicted call's memory until it is delivered. So
    connections with no request being served are throttled: together they may have only a few calls in
    grpcio's queue, and they take turns to add more.
    """

    def __init__(self) -> None:
        self._unclaimed: dict[str, Stream] = {}
        self._secret = secrets.token_hex(12)
        self._numbers = count()
        self._throttled: dict[str, float] = {}  # By call id, the time at which it stops counting.
        self._waiting: dict[Relay, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def register(self, stream: "Stream", *, is_throttled: bool) -> str:
        self._unclaimed[call_id := f"{self._secret}{next(self._numbers)}"] = stream
        if is_throttled:
            self._throttled[call_id] = time.monotonic() + _QUEUED_SECONDS
        return call_id

    def has_room(self, relay: "Relay", *, is_its_turn: bool) -> bool:
        """Whether `relay` may open a call now. If not, `relay.take_turn` is called when it may."""
        if len(self._throttled) < _QUEUED_CALLS and (is_its_turn or not self._waiting):
            return True
        self._waiting[relay] = None
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_QUEUED_SECONDS, self._expire)
        return False

    def claim(self, call_id: str) -> "Stream | None":
        if self._throttled.pop(call_id, None) and self._waiting:
            asyncio.get_running_loop().call_soon(self._give_turns)
        return self._unclaimed.pop(call_id, None)

    def leave(self, relay: "Relay") -> None:
        self._waiting.pop(relay, None)

    def _expire(self) -> None:
        now = time.monotonic()
        self._throttled = {call_id: end for call_id, end in self._throttled.items() if end > now}
        self._give_turns()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_QUEUED_SECONDS, self._expire) if self._waiting else None

    def _give_turns(self) -> None:
        while self._waiting and len(self._throttled) < _QUEUED_CALLS:
            del self._waiting[relay := next(iter(self._waiting))]
            relay.take_turn()


class Stream:
    """The state of one gRPC call, as read from its HTTP/2 frames."""

    def __init__(self, relay: "Relay", stream_id: int, calls: CallRegistry) -> None:
        self.relay = relay
        self.id = stream_id
        self.call_id = calls.register(self, is_throttled=not relay.open_requests)
        self.messages: deque[tuple[bool, int]] = deque()
        """(is compressed, size) of each message that has begun to arrive and has not been read."""
        self.first_message: bytes | None = None
        """A copy, if it is short and came in one frame. Not waiting for grpcio speeds up the first token."""
        self.missing = 0
        """Bytes of the latest message that are yet to come."""
        self.has_ended = False
        """The client will send no more."""
        self.on_arrival: Callable[[], None] | None = None
        self.is_writing = False
        self.has_sent = False
        """Whether any of the reply has gone out since the last sweep."""
        self._stalled_since: float | None = None
        self._unread = 0  # Negative while a message that has its own reservation is arriving.
        self._open_requests = 0
        self._prefix = b""
        self._has_received = False
        self._memory = ConnectionMemory(self.reset, relay.streams)

    def receive(self, data: bytes, at: int, end: int) -> None:
        self._unread += end - at
        if not self._has_received and 0 <= (size := end - at - _MESSAGE_PREFIX.size) <= _MAX_COPIED_BYTES:
            is_whole = _MESSAGE_PREFIX.unpack_from(data, at)[1] == size
            self.first_message = data[end - size : end] if is_whole else None
        self._has_received = True
        while at < end:
            if self.missing:
                taken = min(self.missing, end - at)
                self.missing -= taken
            else:
                taken = min(_MESSAGE_PREFIX.size - len(self._prefix), end - at)
                self._prefix += data[at : at + taken]
                if len(self._prefix) == _MESSAGE_PREFIX.size:
                    self.messages.append(_MESSAGE_PREFIX.unpack(self._prefix))
                    self._prefix, self.missing = b"", self.messages[-1][1]
            at += taken

    def take_message(self) -> None:
        self._unread -= _MESSAGE_PREFIX.size + self.messages.popleft()[1]

    def count_requests(self, change: int) -> None:
        """A request's reservation covers its call, and keeps the call and its connection from eviction."""
        self._open_requests += change
        self.relay.count_requests(change)
        self.count()

    def count(self) -> None:
        is_idle = not self._open_requests
        # Small messages take more as entries of `messages` than as bytes.
        size = max(0, self._unread) + 64 * len(self.messages) + CALL_BYTES * is_idle
        self._memory.set(size, is_waiting=is_idle)

    def sweep(self, now: float) -> None:
        if self.has_sent or not self.is_writing:
            self.has_sent, self._stalled_since = False, None
        elif self._stalled_since is None:
            self._stalled_since = now
        elif now - self._stalled_since >= connections.STALLED_CLIENT_SECONDS:
            self.reset()

    def reset(self) -> None:
        """A status could not end the call: it would wait behind the reply that is not being read."""
        self.relay.reset(self.id)

    def close(self) -> None:
        self._memory.release()


class Relay(asyncio.Protocol):
    """The client's side of one connection."""

    def __init__(self, address: str, calls: CallRegistry, connection: Connection) -> None:
        self.connection = connection
        self._address = address
        self._calls = calls
        self.streams: dict[int, Stream] = {}
        self._last_stream_id = 0
        self.open_requests = 0
        self._server: asyncio.Transport | None = None
        self._pauses: set[str] = set()
        self._connecting: asyncio.Task[None] | None = None
        # Only whole frames are sent to grpcio, and HTTP/2 allows no other frame inside a header block.
        self._partial = b""
        self._longest_write = 0
        self._preface_left = _PREFACE_BYTES
        self._is_in_headers = False
        self._is_last_of_stream = False  # The flag is on the first frame of a block of headers.
        self._resets_for_server: list[bytes] = []
        # Towards the client, frames may be megabytes long, so only a split head is held back.
        self._partial_head = b""
        self._payload_left = 0
        self._resets_for_client: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._client = cast(asyncio.Transport, transport)
        self.connection.opened(self._client, self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.connection.closed()
        self._calls.leave(self)
        self._partial = b""
        for stream_id in list(self.streams):
            self._forget(stream_id)
        if self._server is not None:
            self._server.abort()

    def pause_writing(self) -> None:
        if self._server is not None:
            self._server.pause_reading()
        self._count()

    def resume_writing(self) -> None:
        if self._server is not None and not self._server.is_closing():
            self._server.resume_reading()
        self._count()

    def data_received(self, data: bytes) -> None:
        self._partial += data
        if self._server is None:
            self.set_paused("connecting", True)
            self._connecting = self._connecting or asyncio.create_task(self._connect())
            self._count()
        else:
            self._forward(is_its_turn=False)

    def take_turn(self) -> None:
        self._forward(is_its_turn=True)

    def set_paused(self, reason: str, is_paused: bool) -> None:
        """Reading from the client is paused while at least one reason is set."""
        was_paused = bool(self._pauses)
        (self._pauses.add if is_paused else self._pauses.discard)(reason)
        if bool(self._pauses) != was_paused and not self._client.is_closing():
            (self._client.resume_reading if was_paused else self._client.pause_reading)()

    def _forward(self, *, is_its_turn: bool) -> None:
        if self._server is None or self._server.is_closing():
            return
        data, must_wait = self._partial, False
        at = min(self._preface_left, len(data))
        self._preface_left -= at
        pieces: list[bytes] = []
        copied = 0
        touched: dict[Stream, None] = {}
        while at + _FRAME_HEAD.size <= len(data):
            length_and_type, flags, stream_id = _FRAME_HEAD.unpack_from(data, at)
            if (length := length_and_type >> 8) > MAX_FRAME_BYTES:
                return self.connection.abort()
            start = at + _FRAME_HEAD.size
            if (end := start + length) > len(data):
                break
            kind, stream_id = length_and_type & 255, stream_id & _STREAM_ID_MASK
            if kind in (_DATA, _HEADERS):
                self._is_last_of_stream = bool(flags & _END_STREAM)
            if kind in (_HEADERS, _CONTINUATION):
                if flags & _END_HEADERS and stream_id > self._last_stream_id:
                    if not self.open_requests and not self._calls.has_room(self, is_its_turn=is_its_turn):
                        must_wait = True
                        break
                    self._last_stream_id, is_its_turn = stream_id, False
                    self.streams[stream_id] = opened = Stream(self, stream_id, self._calls)
                    field = b"%b%c%b" % (_CALL_ID_FIELD, len(opened.call_id), opened.call_id.encode())
                    pieces += data[copied:at], _frame(kind, flags ^ _END_HEADERS, stream_id, data[start:end])
                    pieces.append(_frame(_CONTINUATION, _END_HEADERS, stream_id, field))
                    copied = end
                self._is_in_headers = not flags & _END_HEADERS
            if kind == _RST_STREAM:
                self._forget(stream_id)
            elif kind in (_DATA, _HEADERS, _CONTINUATION) and (stream := self.streams.get(stream_id)):
                if kind == _DATA and length:
                    is_padded = bool(flags & _PADDED)
                    stream.receive(
                        data, start + is_padded, max(start + is_padded, end - is_padded * data[start])
                    )
                stream.has_ended |= self._is_last_of_stream
                touched[stream] = None
            at = end
        self._partial, self._longest_write = data[at:], max(self._longest_write, at)
        self._server.write(b"".join([*pieces, data[copied:at]]))
        self.set_paused("waiting for its turn", must_wait)
        self._send_resets()
        # After the write, since counting may reset a stream, and grpcio must see the stream opened first.
        for stream in touched:
            stream.count()
            if stream.on_arrival is not None:
                stream.on_arrival()
        self._count()

    def reply_received(self, data: bytes) -> None:
        """The hot path: every streamed token passes through here."""
        if self._partial_head:
            data, self._partial_head = self._partial_head + data, b""
        at, size, streams = self._payload_left, len(data), self.streams
        while at + _FRAME_HEAD.size <= size:
            length_and_type, flags, stream_id = _FRAME_HEAD.unpack_from(data, at)
            if (kind := length_and_type & 255) == _DATA:
                if stream := streams.get(stream_id):
                    stream.has_sent = True
            elif kind == _RST_STREAM or (kind == _HEADERS and flags & _END_STREAM):
                self._forget(stream_id)
            at += _FRAME_HEAD.size + (length_and_type >> 8)
        if at < size:
            data, self._partial_head = data[:at], data[at:]
        self._payload_left = max(0, at - size)
        if not self._client.is_closing():
            self._client.write(data)
        if self._resets_for_client:
            self._send_resets()

    def reset(self, stream_id: int) -> None:
        self._forget(stream_id)
        self._resets_for_server.append(_frame(_RST_STREAM, 0, stream_id, _CANCEL.to_bytes(4)))
        self._resets_for_client.append(_frame(_RST_STREAM, 0, stream_id, _ENHANCE_YOUR_CALM.to_bytes(4)))
        self._send_resets()

    def count_requests(self, change: int) -> None:
        self.open_requests += change
        if self.open_requests in (0, change):
            self._count()

    def sweep(self, now: float) -> None:
        is_old = now - self.connection.accepted_at >= connections.STALLED_CLIENT_SECONDS
        # Resets that still wait are behind unfinished headers, and their calls' memory is not yet free.
        if (is_old and self._connecting is None) or self._resets_for_server:
            return self.connection.abort()
        # While the whole connection is backed up, its own progress is what counts.
        if not self._client.get_write_buffer_size():
            for stream in list(self.streams.values()):
                stream.sweep(now)
        self._count()

    async def _connect(self) -> None:
        private = None
        try:
            private = socket.socket(socket.AF_UNIX)
            private.setblocking(False)
            private.connect(self._address)  # A Unix socket connects or fails immediately.
        except OSError:
            if private is not None:
                private.close()
            return self.connection.abort()
        self._server, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: _ServerSide(self, self._client), sock=private
        )
        if self.connection.transport is None:
            return self._server.abort()
        self._forward(is_its_turn=False)
        self.set_paused("connecting", False)

    def _send_resets(self) -> None:
        if self._resets_for_server and self._server is not None and not self._is_in_headers:
            _flush(self._resets_for_server, self._server)
        if self._resets_for_client and not self._payload_left:
            _flush(self._resets_for_client, self._client)

    def _forget(self, stream_id: int) -> None:
        if stream := self.streams.pop(stream_id, None):
            self._calls.claim(stream.call_id)
            stream.close()

    def _count(self) -> None:
        size = len(self._partial)
        if self._server is not None:
            # grpcio keeps a read buffer of up to twice the most that has come at once.
            size += _CONNECTION_BYTES + 2 * self._longest_write + self._server.get_write_buffer_size()
        self.connection.report_memory(size, is_waiting=not self.open_requests)


class _ServerSide(asyncio.Protocol):
    def __init__(self, relay: Relay, client: asyncio.Transport) -> None:
        self._relay = relay
        self._client = client

    def data_received(self, data: bytes) -> None:
        self._relay.reply_received(data)

    def pause_writing(self) -> None:
        self._relay.set_paused("grpcio is behind", True)

    def resume_writing(self) -> None:
        self._relay.set_paused("grpcio is behind", False)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._client.is_closing():
            self._client.close()


def _flush(frames: list[bytes], transport: asyncio.Transport) -> None:
    data = b"".join(frames)
    frames.clear()
    if not transport.is_closing():
        transport.write(data)


def _frame(kind: int, flags: int, stream_id: int, payload: bytes) -> bytes:
    return _FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload
