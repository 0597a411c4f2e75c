"""Tells the supervisor of signals, and of changes in other threads, even those before it runs."""

import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self


class Alarm:
    """Within its block, SIGINT or SIGTERM sets `signalled`, and the `fatal`th signal ends the process.

    Only the main thread can have signals.
    """

    def __init__(self, fatal: int = 2, also: Sequence[signal.Signals] = ()) -> None:
        self.signals = 0
        self.on_ring: Callable[[], object] = lambda: None
        self._fatal, self._numbers = fatal, (signal.SIGINT, signal.SIGTERM, *also)

    @property
    def signalled(self) -> bool:
        return self.signals > 0

    def __enter__(self) -> Self:
        numbers = self._numbers if threading.current_thread() is threading.main_thread() else ()
        self._earlier = {number: signal.signal(number, self._on_signal) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def ring(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self.on_ring()

    def _on_signal(self, number: int, _: object) -> None:
        self.signals += 1
        if self.signals == self._fatal:
            os._exit(128 + number)
        self.ring()
