"""Shares out the process's file descriptors, so that connections never take the last of them.

Connections get all but a few. Half of those few are lent to further connections, each for a moment: long
enough to answer a probe or to refuse a request. The other half stay free for model files, logs and the like.
"""

import math
import os
import resource
import sys
import time
from contextlib import suppress

_FEWEST_SPARE, _MOST_SPARE = 64, 512
_RECOUNT_SECONDS = 1.0


class Descriptors:
    """For the event loop's thread only."""

    def __init__(self) -> None:
        self.taken = 0
        """By ordinary connections, with those that they may yet open."""
        self.lent = 0
        self._others = 0
        self._counted_at = -math.inf

    def has_room(self, count: int) -> bool:
        if (now := time.monotonic()) - self._counted_at > _RECOUNT_SECONDS:
            self._counted_at = now
            with suppress(OSError):
                self._others = max(0, len(os.listdir("/dev/fd")) - self.taken - self.lent)
        return self._others + self.taken + count <= _limit() - _spare()

    def can_lend(self, count: int) -> bool:
        return self.lent + count <= _spare() // 2


def at_the_limit() -> str:
    return f"The server has as many connections as its limit of {_limit()} open files (ulimit -n) allows."


def _limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def _spare() -> int:
    limit = _limit()
    return min(max(_FEWEST_SPARE, limit // 8), _MOST_SPARE, limit // 2)


descriptors = Descriptors()
