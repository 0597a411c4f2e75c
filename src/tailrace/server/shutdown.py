"""Runs listeners until a signal, then drains them. Shared by the server and by both kinds of front end."""

import asyncio
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Protocol, Self

from tailrace.errors import TailraceError

logger = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.02


class Listener(Protocol):
    task: asyncio.Task[None]

    @property
    def is_busy(self) -> bool: ...

    async def close(self) -> None: ...


class Notifier:
    """Sets an asyncio event from any thread or signal handler. It may be made before the event loop."""

    def __init__(self) -> None:
        self._wake: Callable[[], object] = lambda: None

    def subscribe(self) -> asyncio.Event:
        """Earlier notifications are lost, so the subscriber checks its condition before it first waits."""
        event, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wake = lambda: loop.call_soon_threadsafe(event.set)
        return event

    def notify(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self._wake()


class ShutdownSignals(Notifier):
    """Counts SIGINT, SIGTERM and `also` inside its `with` block. Signal number `exit_at` ends the process.

    Outside the main thread it does nothing, since only that thread may set signal handlers.
    """

    def __init__(self, exit_at: int = 2, also: Sequence[signal.Signals] = ()) -> None:
        super().__init__()
        self.count = 0
        self._exit_at = exit_at
        self._numbers = (signal.SIGINT, signal.SIGTERM, *also)

    def __enter__(self) -> Self:
        numbers = self._numbers if threading.current_thread() is threading.main_thread() else ()
        self._previous_handlers = {number: signal.signal(number, self._on_signal) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        self.count += 1
        if self.count == self._exit_at:
            os._exit(128 + number)
        self.notify()


async def run_until_signal(
    signals: ShutdownSignals,
    listeners: Sequence[Listener],
    monitors: Sequence[Coroutine[None, None, None]],
    start_draining: Callable[[], None],
    grace: float,
) -> None:
    """Returns after a signal, once open requests have finished or `grace` seconds have passed.

    `monitors` run in the background meanwhile, and an error from one of them is raised at once. Either way
    `start_draining` is called. The listeners stay open, so that probes and new requests are told why they
    fail, and the caller closes them.
    """
    woken = signals.subscribe()
    tasks = [asyncio.create_task(each) for each in monitors]
    for task in (*tasks, *(listener.task for listener in listeners)):
        task.add_done_callback(lambda _: woken.set())
    try:
        while not signals.count:
            if stopped := [listener.task for listener in listeners if listener.task.done()]:
                raise TailraceError(f"A listener has stopped: {stopped[0].exception()!r}.")
            for task in tasks:
                if task.done():
                    task.result()
            await woken.wait()
            woken.clear()
    finally:
        start_draining()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    logger.info("Shutting down. Open requests have %g s to finish; a second signal ends them", grace)
    deadline = time.monotonic() + grace
    while any(each.is_busy for each in listeners) and signals.count == 1 and time.monotonic() < deadline:
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
