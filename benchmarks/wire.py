"""Streaming clients on bare sockets. While the clock runs they only stamp and keep what arrives.

A client library spends about as long on a message as the server does, and would hide what is measured.
"""

import re
import selectors
import socket
import struct
import time
from collections.abc import Iterator, Sequence

Messages = list[tuple[float, bytes]]
"""Of one stream, each with the `perf_counter` at which it arrived."""

_SILENCE_SECONDS = 30
_READ_BYTES = 2**16

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = _INITIAL_WINDOW_SIZE = 4
_WINDOW_BYTES = 2**30
_FRAME_HEAD = struct.Struct(">IBI")  # The first holds 24 bits of length, then the type.


class SseClient:
    """One HTTP/1.1 connection for each stream, kept open between calls."""

    def __init__(self, port: int, path: str, streams: int) -> None:
        self._path = path
        self._sockets = [_connect(port) for _ in range(streams)]
        self._selector = selectors.DefaultSelector()
        for index, connection in enumerate(self._sockets):
            self._selector.register(connection, selectors.EVENT_READ, index)
        self._reads: list[Messages] = []

    def run(self, bodies: Sequence[bytes]) -> None:
        self._reads = [[] for _ in bodies]
        for connection, body in zip(self._sockets, bodies, strict=True):
            head = f"POST {self._path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + body)
        tails, unfinished = [b""] * len(bodies), len(bodies)
        while unfinished:
            if not (ready := self._selector.select(_SILENCE_SECONDS)):
                raise TimeoutError("The server has gone silent.")
            for key, _ in ready:
                data, reads = _receive(self._sockets[key.data]), self._reads[key.data]
                if not reads and not data.startswith(b"HTTP/1.1 200"):
                    raise ConnectionError(f"The server refused: {data[:1000]!r}")
                reads.append((time.perf_counter(), data))
                tails[key.data] = (tails[key.data] + data[-7:])[-7:]
                unfinished -= tails[key.data] == b"\r\n0\r\n\r\n"

    def messages(self) -> Iterator[Messages]:
        """The JSON of each event. The server never splits one between chunks."""
        for reads in self._reads:
            events, rest = [], b""
            for arrival, data in reads:
                whole, _, rest = (rest + data).rpartition(b"\n")
                events += [(arrival, each) for each in re.findall(rb"^data: (\{.*)", whole, re.MULTILINE)]
            yield events

    def close(self) -> None:
        self._selector.close()
        for connection in self._sockets:
            connection.close()


class GrpcClient:
    """All streams on one HTTP/2 connection, as a gateway has them. Each call sends one small message."""

    def __init__(self, port: int, path: str) -> None:
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        # HPACK's plain literals.
        self._headers = b"".join(
            b"\0" + b"".join(bytes([len(text)]) + text.encode() for text in field) for field in fields.items()
        )
        self._socket = _connect(port)
        self._socket.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WINDOW_BYTES))
            + _frame(_WINDOW_UPDATE, 0, 0, _WINDOW_BYTES.to_bytes(4))
        )
        self._next_stream, self._unread = 1, b""
        self._reads: dict[int, Messages] = {}

    def run(self, bodies: Sequence[bytes]) -> None:
        self._reads = {self._next_stream + 2 * index: [] for index in range(len(bodies))}
        self._next_stream += 2 * len(bodies)
        for stream, body in zip(self._reads, bodies, strict=True):
            self._socket.sendall(
                _frame(_HEADERS, _END_HEADERS, stream, self._headers)
                + _frame(_DATA, _END_STREAM, stream, b"\0" + len(body).to_bytes(4) + body)
            )
        unfinished = set(self._reads)
        while unfinished:
            self._unread += _receive(self._socket)
            arrival = time.perf_counter()
            for kind, flags, stream, payload in self._take_frames():
                if kind == _DATA:
                    self._reads[stream].append((arrival, payload))
                elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
                    unfinished.discard(stream)
                elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                    self._socket.sendall(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
                elif kind == _GO_AWAY:
                    raise ConnectionError(f"The server sent GOAWAY: {payload[8:]!r}")

    def messages(self) -> Iterator[Messages]:
        for reads in self._reads.values():
            messages, rest = [], b""
            for arrival, data in reads:
                rest += data
                while len(rest) >= (end := 5 + int.from_bytes(rest[1:5])):
                    messages.append((arrival, rest[5:end]))
                    rest = rest[end:]
            yield messages

    def close(self) -> None:
        self._socket.close()

    def _take_frames(self) -> Iterator[tuple[int, int, int, bytes]]:
        data, start = self._unread, 0
        while start + _FRAME_HEAD.size <= len(data):
            length_and_kind, flags, stream = _FRAME_HEAD.unpack_from(data, start)
            if (end := start + _FRAME_HEAD.size + (length_and_kind >> 8)) > len(data):
                break
            yield length_and_kind & 255, flags, stream, data[start + _FRAME_HEAD.size : end]
            start = end
        self._unread = data[start:]


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def _connect(port: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), _SILENCE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _receive(connection: socket.socket) -> bytes:
    if not (data := connection.recv(_READ_BYTES)):
        raise ConnectionError("The server hung up.")
    return data
