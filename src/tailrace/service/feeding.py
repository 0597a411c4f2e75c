"""Runs any number of generations through the bounded queue, feeding it as it empties."""

import queue
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from tailrace.errors import OverloadedError
from tailrace.service.generation import Generation
from tailrace.service.model_service import ModelService

# Other callers may fill the queue, and nothing tells us when their requests end.
_RETRY_FULL_QUEUE_SECONDS = 0.05


def as_finished(service: ModelService, generations: Sequence[Generation]) -> Iterator[int]:
    """Submits them in order, and yields each one's position when it ends. They must not stream."""
    finished: queue.SimpleQueue[int] = queue.SimpleQueue()
    unqueued = deque(generations)
    for position, generation in enumerate(unqueued):
        generation.changed.waiters.append(partial(finished.put, position))
    for _ in generations:
        while True:
            _queue_what_fits(service, unqueued, offline=len(generations) > 1)
            with suppress(queue.Empty):
                position = finished.get(timeout=_RETRY_FULL_QUEUE_SECONDS if unqueued else None)
                break
        yield position


def _queue_what_fits(service: ModelService, unqueued: deque[Generation], offline: bool) -> None:
    room, count = service.free_places, 0
    for generation in unqueued:
        if (room := room - len(generation.choices)) < 0:
            break
        count += 1
    while count:
        try:
            service.submit(list(islice(unqueued, count)), offline=offline)
        except OverloadedError:  # They do not all fit in memory, or another thread took the room first.
            count //= 2
        else:
            for _ in range(count):
                unqueued.popleft()
            return
