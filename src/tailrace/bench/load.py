"""The load generator: starts requests by concurrency or by rate, and times them."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator

import msgspec

from tailrace.bench.options import Load
from tailrace.errors import TailraceError


class Reply(msgspec.Struct, kw_only=True, frozen=True):
    input_tokens: int
    output_tokens: int
    cached_tokens: int | None = None
    """None if the server does not say."""
    arrivals: list[float] = []
    """When each streamed piece of output came, by `time.perf_counter`."""
    text: str | None = None


class Result(msgspec.Struct, frozen=True):
    index: int
    start: float
    end: float
    reply: Reply | None = None
    error: str | None = None


Send = Callable[[], Awaitable[Reply]]
"""Makes one request, prepared beforehand. A `TailraceError` counts it as failed."""


async def generate_load(requests: Iterable[Send], load: Load, on_result: Callable[[Result], None]) -> None:
    """Returns once all that were started have ended. `requests` may be endless if the load has a duration."""
    places = None if load.concurrency is None else asyncio.Semaphore(load.concurrency)
    began = time.perf_counter()
    duration = math.inf if load.duration is None else load.duration

    async def request(index: int, send: Send) -> None:
        start = time.perf_counter()
        try:
            reply, error = await send(), None
        except TailraceError as failure:
            reply, error = None, str(failure)
        on_result(Result(index, start, time.perf_counter(), reply, error))
        if places is not None:
            places.release()

    async with asyncio.TaskGroup() as tasks:
        for index, (send, due) in enumerate(zip(requests, arrival_times(load), strict=False)):
            if due >= duration:
                break
            if (wait := began + due - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
            if places is not None:
                await places.acquire()
                if time.perf_counter() - began >= duration:
                    break
            tasks.create_task(request(index, send))


def arrival_times(load: Load) -> Iterator[float]:
    """Seconds from the start. They are fixed ahead, so a slow server does not slow the arrivals."""
    draws, due = random.Random(load.seed), 0.0
    while True:
        yield due
        if load.request_rate is not None:
            due += draws.expovariate(load.request_rate)
