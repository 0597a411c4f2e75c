"""Tells the supervisor of signals, and of changes in other threads, even those before it runs."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress


class Alarm:
    """Takes over SIGINT and SIGTERM. The first sets `signalled`; the second ends the process at once."""

    def __init__(self) -> None:
        self.signalled = False
        self.on_ring: Callable[[], object] = lambda: None
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self._on_signal)

    def ring(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self.on_ring()

    def _on_signal(self, number: int, _: object) -> None:
        if self.signalled:
            os._exit(128 + number)
        self.signalled = True
        self.ring()
