"""The outcomes that callers await from an engine."""

import itertools
import threading
from concurrent.futures import Future
from typing import Any

from tailrace.errors import UnavailableError


class Errands:
    """Safe from any thread. Each outcome is settled, or fails when the engine ends."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, Future[Any]] = {}
        self._is_closed = False
        self._lock = threading.RLock()

    def open(self) -> tuple[int, Future[Any]]:
        number, outcome = next(self._numbers), Future[Any]()
        outcome.set_running_or_notify_cancel()  # It runs even if its caller leaves.
        with self._lock:
            self._open[number] = outcome
            if self._is_closed:
                self.close()
        return number, outcome

    def settle(self, number: int, value: object) -> None:
        self._open.pop(number).set_result(value)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._open:
                self._open.popitem()[1].set_exception(UnavailableError("The engine has stopped."))
