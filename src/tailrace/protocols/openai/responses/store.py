"""Finished responses, kept in memory for `previous_response_id`."""

import threading
from collections import OrderedDict
from typing import NamedTuple

MAX_RESPONSES = 4096
MAX_BYTES = 64 * 2**20


class Stored(NamedTuple):
    """Both are JSON, so that the size is known and no reader can change them."""

    response: bytes
    conversation: bytes
    """From its very start, so that it outlives the responses before it."""

    @property
    def size(self) -> int:
        return len(self.response) + len(self.conversation)


class ResponseStore:
    """Drops the least recently used first. Safe from any thread."""

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses = max_responses
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def put(self, response_id: str, entry: Stored) -> None:
        if entry.size > self._max_bytes:
            return
        with self._lock:
            self._entries[response_id] = entry
            self._size += entry.size
            while len(self._entries) > self._max_responses or self._size > self._max_bytes:
                self._size -= self._entries.popitem(last=False)[1].size

    def get(self, response_id: str) -> Stored | None:
        with self._lock:
            if (entry := self._entries.get(response_id)) is not None:
                self._entries.move_to_end(response_id)
            return entry

    def pop(self, response_id: str) -> Stored | None:
        with self._lock:
            if (entry := self._entries.pop(response_id, None)) is not None:
                self._size -= entry.size
            return entry


def not_stored(name: str) -> str:
    return f"{name[:100]!r} is not stored. The server keeps only its latest responses, until it stops."
