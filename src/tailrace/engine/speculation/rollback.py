"""A recurrent state cannot unread a wrong guess, so it is copied first.

If any guess falls, the sequence goes back to the copy, and its next step reads the tokens that stood.
"""

from tailrace.backends.interface import Step
from tailrace.engine.block_pool import BlockPool
from tailrace.engine.sequence import Sequence


class Rollback:
    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool, self._size = pool, block_size
        self._copies: dict[int, int] = {}  # by sequence
        self._untold: dict[int, tuple[int, int, list[int]]] = {}

    def prepare(self, sequence: Sequence, count: int, step: Step) -> int:
        """How many guesses can follow the row that is scheduled: they stay within its block."""
        count = min(count, -sequence.computed % self._size) if self._pool.available else 0
        if count:
            copy = self._copies[sequence.id] = self._pool.allocate()
            step.recent_copies.append((sequence.recent[sequence.computed // self._size], copy))
        return count

    def settle(self, sequence: Sequence, is_kept: bool) -> bool:
        spare, index = self._copies.pop(sequence.id), sequence.computed // self._size
        if not is_kept:
            self._untold[sequence.id] = sequence.slot, index, [spare]
            sequence.recent[index], spare = spare, sequence.recent[index]
            sequence.computed -= 1
        self._pool.release([spare])
        return is_kept

    def tell(self, step: Step) -> None:
        step.new_recent_blocks += self._untold.values()
        self._untold.clear()

    def forget(self, sequence: Sequence) -> None:
        self._untold.pop(sequence.id, None)
        if sequence.id in self._copies:
            self._pool.release([self._copies.pop(sequence.id)])
