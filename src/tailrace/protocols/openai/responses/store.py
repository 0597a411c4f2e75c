"""Finished responses, kept in memory for `previous_response_id`."""

import threading
from typing import NamedTuple

from tailrace.bounded_cache import BoundedCache
from tailrace.errors import InvalidRequestError

MAX_RESPONSES = 4096
MAX_BYTES = 128 * 2**20


class Stored(NamedTuple):
    """Both are JSON, so that the size is known and no reader can change them."""

    response: bytes
    conversation: bytes
    """From its very start, so that it outlives the responses before it."""

    @property
    def size(self) -> int:
        return len(self.response) + len(self.conversation)


class ResponseStore:
    """Safe from any thread."""

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._entries = BoundedCache[str, Stored](max_bytes, max_responses)
        self._lock = threading.Lock()

    def check_fits(self, entry: Stored) -> None:
        """For a response that has no output yet. Half of an entry's room is left for that."""
        if entry.size > (limit := self._entries.max_entry_size // 2):
            raise InvalidRequestError(
                f"This request and its conversation take {entry.size} bytes, but the limit for a stored "
                f"response is {limit}. Set 'store' to false, or send less.",
                "store",
            )

    def put(self, response_id: str, entry: Stored) -> bool:
        """False if it is too large."""
        with self._lock:
            return self._entries.put(response_id, entry, entry.size)

    def get(self, response_id: str) -> Stored | None:
        with self._lock:
            return self._entries.get(response_id)

    def pop(self, response_id: str) -> Stored | None:
        with self._lock:
            return self._entries.pop(response_id)


def not_stored(name: str) -> str:
    return f"{name[:100]!r} is not stored. The server keeps only its latest responses, until it stops."
