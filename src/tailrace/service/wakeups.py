"""How the engine's thread tells threads and event loops that there is news."""

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import repeat

Waiter = asyncio.Future[None] | Callable[[], object]

_WOKEN_IN_A_TURN = 8
_CROWD = 32
_NEXT_CALL_SECONDS = 0.003
_LONGEST_DELAY_SECONDS = 0.04

_due: dict[asyncio.AbstractEventLoop, deque[tuple[asyncio.Future[None], float]]] = {}
"""Each with the time after which it no longer makes way."""
_way_made_until = 0.0


class Signal:
    """A counter to wait on. It needs no lock: a waiter joins the list and then reads `count`,
    while `fire` raises `count` and then empties the list, so one of the two sees the other.
    """

    __slots__ = ("count", "waiters")

    def __init__(self) -> None:
        self.count = 0
        self.waiters: list[Waiter] = []

    def wait(self, seen: int, timeout: float | None = None) -> bool:
        """True once `count` has moved on from `seen`."""
        event = threading.Event()
        with self._joined(event.set):
            return self.count != seen or event.wait(timeout)

    async def wait_async(self, seen: int) -> None:
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self._joined(future):
            if self.count == seen:
                await future

    @contextmanager
    def _joined(self, waiter: Waiter) -> Iterator[None]:
        self.waiters.append(waiter)
        try:
            yield
        finally:
            if self.waiters:
                with suppress(ValueError):
                    self.waiters.remove(waiter)


def fire(signals: Iterable[Signal]) -> None:
    """Wakes each event loop once, however many of its tasks are waiting."""
    futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for signal in signals:
        signal.count += 1
        while signal.waiters:
            try:
                waiter = signal.waiters.pop()
            except IndexError:  # The last one has just given up.
                break
            if isinstance(waiter, asyncio.Future):
                futures[waiter.get_loop()].append(waiter)
            else:
                waiter()
    for loop, waiting in futures.items():
        with suppress(RuntimeError):  # Its loop is closed.
            loop.call_soon_threadsafe(_resolve, waiting)


def make_way() -> None:
    """A gRPC call has been accepted, and more may be behind it.

    gRPC accepts one call at a time, and each waits its turn behind every write under way. So for a moment
    a crowd of streams is left asleep: their tokens then share a message.
    """
    global _way_made_until
    _way_made_until = time.monotonic() + _NEXT_CALL_SECONDS


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    loop = futures[0].get_loop()
    entries = zip(futures, repeat(time.monotonic() + _LONGEST_DELAY_SECONDS))
    if (due := _due.get(loop)) is not None:
        due.extend(entries)
    else:
        _due[loop] = deque(entries)
        _resolve_some(loop)


def _resolve_some(loop: asyncio.AbstractEventLoop) -> None:
    """A few in each turn of the loop: gRPC takes several turns to accept a call, so they must be short."""
    due = _due[loop]
    if len(due) > _CROWD and time.monotonic() < min(_way_made_until, due[0][1]):
        loop.call_later(_NEXT_CALL_SECONDS, _resolve_some, loop)
        return
    for _ in range(min(len(due), _WOKEN_IN_A_TURN)):
        if not (future := due.popleft()[0]).done():
            future.set_result(None)
    if due:
        loop.call_soon(_resolve_some, loop)
    else:
        del _due[loop]
