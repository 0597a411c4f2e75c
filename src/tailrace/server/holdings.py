"""The memory that connections and gRPC calls hold outside any handler, as a part of the process's budget.

By the time we learn of this memory it is taken, so it cannot be refused. Instead, when clients that keep us
waiting hold too much together, those that have held the most for longest are cut off. A new, small request
is therefore never the one to pay.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sized

from tailrace.host import format_bytes, return_free_memory
from tailrace.memory import budget
from tailrace.protocols.offload import big_work

logger = logging.getLogger(__name__)

_SHARE = 1 / 4
# Half of what the budget keeps for small requests, for when large ones have taken all the rest.
_SHARE_WHEN_FULL = 1 / 16
# Evicting a little more than is needed spares us a sort at every new connection.
_LEFT_AFTER_EVICTION = 7 / 8
# Past this, only size counts, so that an idle stream does not go before a client that hoards megabytes.
_OLDEST_SECONDS = 5
# Below this, only age counts, so that a new connection does not go before older and smaller ones.
_ORDINARY_BYTES = 2**17
_WARNING_SECONDS = 10
_RETURN_SECONDS = 0.05
_LARGE_BYTES = 2**18
_WORTH_RETURNING_BYTES = 2**24

_reservation = budget.reserve()
_waiting_since: dict["Holding", float] = {}
_waiting_bytes = 0
_freed_bytes = 0


class RareWarning:
    """Logs at most once in `_WARNING_SECONDS`."""

    _last = -math.inf

    def __call__(self, text: str) -> None:
        if (now := time.monotonic()) - self._last >= _WARNING_SECONDS:
            self._last = now
            logger.warning("%s", text)


_warn = RareWarning()


class Holding:
    """What one connection or call holds. For the event loop's thread only."""

    __slots__ = ("_crowd", "_evict", "_size")

    def __init__(self, evict: Callable[[], None], crowd: Sized = ()) -> None:
        """`crowd` is all the calls of a call's connection. The more they are, the sooner each must go."""
        self._crowd = crowd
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
    """glibc keeps freed memory for the thread that took it, while the budget gives it to any other."""
    global _freed_bytes
    if size >= _LARGE_BYTES:
        _freed_bytes += size
        if _freed_bytes >= _WORTH_RETURNING_BYTES:
            _freed_bytes = 0
            # Shortly, since the caller's own frames still refer to it.
            asyncio.get_running_loop().call_later(_RETURN_SECONDS, big_work.submit, return_free_memory)


def _evict_excess() -> None:
    most = budget.limit * (_SHARE_WHEN_FULL if budget.used > budget.largest else _SHARE)
    if _waiting_bytes <= most:
        return
    _warn(
        f"Idle, slow and unread connections hold over {format_bytes(int(most))}, their share of the memory "
        "for requests. Closing those that hold the most"
    )
    now = time.monotonic()

    def byte_seconds(holding: Holding) -> float:
        seconds = 1 + min(now - _waiting_since[holding], _OLDEST_SECONDS)
        return max(holding._size, _ORDINARY_BYTES) * max(1, len(holding._crowd)) * seconds

    for holding in sorted(_waiting_since, key=byte_seconds, reverse=True):
        if _waiting_bytes <= most * _LEFT_AFTER_EVICTION:
            break
        if evict := holding._evict:
            holding.release()
            evict()
