"""The turns that gRPC streams take to write their tokens.

grpcio handles what has completed in order, and accepts one call at a time. So each new call waits behind
every write under way: with a thousand of them, a dozen calls get in each second. Here few are under way.
A stream reads its tokens only once it has its turn, so those that came meanwhile share a message.
"""

import asyncio
import time
from collections import deque

WRITES_AT_ONCE = 16
WRITES_WHILE_CALLS_ARRIVE = 1
NEXT_CALL_SECONDS = 0.003
# A write that takes longer is waiting for its client, and is in nobody's way.
LONGEST_TURN_SECONDS = 0.005

Turn = asyncio.Future[None]


class WriteTurns:
    """Shared by the streams of one listener, first come, first served."""

    def __init__(self) -> None:
        self._waiting: deque[Turn] = deque()
        self._deadlines: dict[Turn, float] = {}  # Of those under way, the oldest first.
        self._way_made_until = 0.0
        self._is_timer_set = False

    def make_way(self) -> None:
        """A call has been accepted, and more may be behind it."""
        self._way_made_until = time.monotonic() + NEXT_CALL_SECONDS

    def ask(self) -> Turn:
        """To be awaited. One that is never ended, as when its client leaves, runs out."""
        turn: Turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._admit()
        return turn

    def end(self, turn: Turn) -> None:
        self._deadlines.pop(turn, None)
        if self._waiting:
            self._admit()

    def _admit(self) -> None:
        now, deadlines = time.monotonic(), self._deadlines
        while deadlines and deadlines[oldest := next(iter(deadlines))] <= now:
            del deadlines[oldest]
        limit = WRITES_WHILE_CALLS_ARRIVE if now < self._way_made_until else WRITES_AT_ONCE
        while self._waiting and len(deadlines) < limit:
            if not (turn := self._waiting.popleft()).cancelled():
                deadlines[turn] = now + LONGEST_TURN_SECONDS
                turn.set_result(None)
        if self._waiting and not self._is_timer_set:
            self._is_timer_set = True
            asyncio.get_running_loop().call_later(LONGEST_TURN_SECONDS, self._look_again)

    def _look_again(self) -> None:
        self._is_timer_set = False
        self._admit()
