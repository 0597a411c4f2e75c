"""One budget for all the memory that requests take: bodies, gRPC messages, prompts, outputs and replies.

Whatever grows with a request reserves its bytes here first, and the request gets a 429 if they are not
left. So no mix of requests can take the process past its container's limit.
"""

import threading
from typing import Self

from tailrace.errors import TOO_LARGE, TRY_AGAIN, InvalidRequestError, OverloadedError
from tailrace.host import format_bytes, free_memory

SMALL_BYTES = 2**21
"""Reservations up to this size are those of ordinary requests."""
# Larger ones cannot take the rest, so they can never keep an ordinary request out.
_SHARE_OF_LARGE = 0.875


class MemoryBudget:
    """Safe from any thread."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._cached = 0
        # Reentrant: the garbage collector may release a reservation from inside any allocation.
        self._lock = threading.RLock()

    @property
    def largest(self) -> int:
        """The most that one reservation can have, when nothing else is reserved."""
        return int(self.limit * _SHARE_OF_LARGE)

    def reserve(self, size: int = 0) -> "Reservation":
        reservation = Reservation(self)
        reservation.resize(size)
        return reservation

    def count_cached(self, change: int) -> None:
        """Says how much of what is reserved lies in caches, which waiting does not bring back."""
        with self._lock:
            self._cached += change

    def check_possible(self, size: int) -> None:
        """Refuses a size that would not fit even if every other request had ended."""
        if size > (most := max(0, self._ceiling(size) - self._cached)):
            raise InvalidRequestError(
                f"The request could take {format_bytes(size)} of memory, but this server has only "
                f"{format_bytes(most)} for one request. {TOO_LARGE}"
            )

    def _ceiling(self, size: int) -> int:
        return self.limit if size <= SMALL_BYTES else self.largest

    def _exchange(self, reservation: "Reservation", size: int, force: bool) -> None:
        with self._lock:
            growth = size - reservation.size
            if growth > 0 and not force and self.used + growth > self._ceiling(size):
                self.check_possible(size)
                raise OverloadedError(f"The server's memory for requests is in use. {TRY_AGAIN}")
            self.used += growth
            reservation.size = size


class Reservation:
    """Bytes of a budget. They return on `release`, at the end of a `with`, or when this is dropped."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.size = 0

    def resize(self, size: int, *, force: bool = False) -> None:
        """If the bytes are not left, this stays as it was and raises `OverloadedError`, or
        `InvalidRequestError` if they never could be. `force` is for memory that is taken already.
        """
        self._budget._exchange(self, size, force)

    def release(self) -> None:
        if self.size:
            self.resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    __del__ = release


budget = MemoryBudget(free_memory() // 2)
"""This process's. Its limit is set again whenever a model is loaded or unloaded."""
