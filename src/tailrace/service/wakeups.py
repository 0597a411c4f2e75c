"""How the engine's thread tells threads and event loops that there is news."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

Waiter = asyncio.Future[None] | Callable[[], object]

_WOKEN_IN_A_TURN = 8
_due: dict[asyncio.AbstractEventLoop, deque[asyncio.Future[None]]] = {}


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


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    loop = futures[0].get_loop()
    if (due := _due.get(loop)) is not None:
        due.extend(futures)
    else:
        _due[loop] = deque(futures)
        _resolve_some(loop)


def _resolve_some(loop: asyncio.AbstractEventLoop) -> None:
    """A few in each turn of the loop: gRPC takes several turns to accept a call, so they must be short."""
    due = _due[loop]
    for _ in range(min(len(due), _WOKEN_IN_A_TURN)):
        if not (future := due.popleft()).done():
            future.set_result(None)
    if due:
        loop.call_soon(_resolve_some, loop)
    else:
        del _due[loop]
