"""Learns that the other end of a socket has gone, without taking what another thread is to read."""

import select
from collections.abc import Iterable


def wait_for_hang_up(descriptors: Iterable[int], seconds: float | None = None) -> bool:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLRDHUP)
    return bool(poll.poll(None if seconds is None else 1000 * seconds))
