"""Tells the supervisor of signals, and of changes in other threads, even those before it runs."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self


class Alarm:
    """Within its block, the first SIGINT or SIGTERM sets `signalled`, and the second ends the process.

    Only the main thread can have signals.
    """

    def __init__(self) -> None:
        self.signalled = False
        self.on_ring: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        self._earlier = {number: signal.signal(number, self._on_signal) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def ring(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self.on_ring()

    def _on_signal(self, number: int, _: object) -> None:
        if self.signalled:
            os._exit(128 + number)
        self.signalled = True
        self.ring()
