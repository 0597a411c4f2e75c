"""Runs any number of generations through the bounded queue, feeding it as it empties."""

import queue
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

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
    room = service.capacity - service.open_sequences
    batch = []
    while unqueued and (room := room - len(unqueued[0].choices)) >= 0:
        batch.append(unqueued.popleft())
    try:
        if batch:
            service.submit(batch, offline=offline)
    except OverloadedError:  # Another thread took the room first.
        unqueued.extendleft(reversed(batch))
