"""The socket between a service and an engine in a process of its own. Both ends are our own code."""

import pickle
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

import msgspec

from tailrace.backends.plain_pickle import pickled
from tailrace.engine.messages import StepReport

_HEADER = struct.Struct("<?Q")  # whether it is a report, and its size


class Channel:
    """Any thread may send, and one receives. Reports go as msgpack, for speed; all else is pickled."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._incoming = connection.makefile("rb")
        self._sending = threading.Lock()
        self._decode_report = msgspec.msgpack.Decoder(StepReport).decode

    def send(self, message: object) -> None:
        """To a closed end it is dropped: `receive` tells of that."""
        is_report = isinstance(message, StepReport)
        data = msgspec.msgpack.encode(message) if is_report else pickled(message)
        with self._sending, suppress(OSError):
            self._connection.sendall(_HEADER.pack(is_report, len(data)) + data, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """Raises EOFError once either end has hung up or died."""
        is_report, size = _HEADER.unpack(self._read(_HEADER.size))
        return (self._decode_report if is_report else pickle.loads)(self._read(size))

    def hang_up(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._incoming.close()
        self._connection.close()

    def _read(self, size: int) -> bytes:
        with suppress(OSError):
            if len(data := self._incoming.read(size)) == size:
                return data
        raise EOFError
