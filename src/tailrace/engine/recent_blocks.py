"""The second pool, whose blocks a sequence holds only while it can still read them. See `ops.caches`.

They have the keys of the first pool's, and a prefix is reused only where both pools have their part of it.
"""

from collections.abc import Iterable

from tailrace.backends.interface import RecentPool, Step
from tailrace.engine.block_pool import BlockPool
from tailrace.engine.sequence import Sequence


class RecentBlocks:
    """For windows of KV."""

    def __init__(self, info: RecentPool, block_size: int) -> None:
        self.pool = BlockPool(info.block_count, info.reusable)
        self._info, self._size = info, block_size

    @property
    def bytes_filled(self) -> int:
        return (self.pool.held + self.pool.reusable) * self._info.block_bytes

    def most_held(self, length: int) -> int:
        """By a sequence of this length, outside a long chunk."""
        return min(self._info.per_sequence, -(-length // self._size))

    def still_to_take(self, sequence: Sequence) -> int:
        """The most, up to its last token."""
        return (
            sequence.last_computed // self._size - sequence.computed // self._size + self.lacks_next(sequence)
        )

    def match(self, sequence: Sequence, most_blocks: int) -> tuple[int, dict[int, int]]:
        """The longest prefix that can be resumed from, in blocks, and what it needs of this pool by index."""
        length, found = most_blocks, dict[int, int]()
        for index in reversed(range(most_blocks)):
            if index < self._first_read(length * self._size):
                break
            if blocks := self.pool.match([sequence.block_key(index, self._size)]):
                found[index] = blocks[0]
            else:
                length, found = index, {}
        return length, dict(reversed(found.items()))

    def admit(self, sequence: Sequence, shared: dict[int, int], step: Step) -> None:
        self.pool.acquire(shared.values())
        sequence.recent = shared
        step.new_recent_blocks += [(sequence.slot, index, [block]) for index, block in shared.items()]

    def release_passed(self, sequence: Sequence) -> None:
        first, held = self._first_read(sequence.computed), sequence.recent
        while held and (index := next(iter(held))) < first:
            self.pool.release([held.pop(index)])

    def release_ahead(self, sequence: Sequence) -> None:
        """Those that only rejected guesses were written to."""
        held = sequence.recent
        while held and (index := next(reversed(held))) * self._size >= sequence.computed:
            self.pool.release([held.pop(index)])

    def retire(self, sequence: Sequence) -> None:
        self.pool.release(list(sequence.recent.values()))
        sequence.recent = {}

    def lacks_next(self, sequence: Sequence) -> bool:
        return sequence.computed // self._size not in sequence.recent

    def longest_chunk(self, sequence: Sequence, start: int, count: int, room: int) -> int:
        """As much of `count` as needs no more than `room` new blocks."""
        first = start // self._size
        return max(0, min(count, (first + (first in sequence.recent) + room) * self._size - start))

    def provide(self, sequence: Sequence, count: int, step: Step) -> None:
        """For the sequence's next `count` tokens."""
        for index in self._written(sequence.computed, count):
            if index not in sequence.recent:
                block = sequence.recent[index] = self.pool.allocate()
                step.new_recent_blocks.append((sequence.slot, index, [block]))

    def publish(self, sequence: Sequence, index: int) -> None:
        if index in sequence.recent:
            self.pool.publish(sequence.recent[index], sequence.block_key(index, self._size), None)

    def settle(self) -> None:
        """Whatever is admitted from now on runs after all that was scheduled so far."""

    def _first_read(self, position: int) -> int:
        return (position + 1 - self._info.window) // self._size

    def _written(self, start: int, count: int) -> Iterable[int]:
        return range(start // self._size, (start + count - 1) // self._size + 1)


class StateBlocks(RecentBlocks):
    """For recurrent states. A full block is a snapshot, and is large, so few are kept of one sequence.

    Those are its newest, its prompt's last, and the one where it parts from another sequence.
    """

    def __init__(self, info: RecentPool, block_size: int) -> None:
        super().__init__(info, block_size)
        self._snapshots: list[tuple[Sequence, int]] = []

    def longest_chunk(self, sequence: Sequence, start: int, count: int, room: int) -> int:
        if start < sequence.fork <= start + count - self._size:
            count = sequence.fork - start
        while count and sum(index not in sequence.recent for index in self._written(start, count)) > room:
            count = max(0, (start + count - 1) // self._size * self._size - start)
        return count

    def publish(self, sequence: Sequence, index: int) -> None:
        """Only once it is settled: a state is not there yet for the other sequences of its own step."""
        if index in sequence.recent and index == sequence.computed // self._size - 1:
            self._snapshots.append((sequence, index))

    def settle(self) -> None:
        for sequence, index in self._snapshots:
            key = sequence.block_key(index, self._size)
            if self.pool.match([key]):
                continue
            super().publish(sequence, index)
            if sequence.newest_snapshot is not None:
                self.pool.forget(sequence.newest_snapshot)
            is_kept = index + 1 in (sequence.fork // self._size, sequence.prompt_length // self._size)
            sequence.newest_snapshot = None if is_kept else key
        self._snapshots.clear()

    def _first_read(self, position: int) -> int:
        return (position - 1) // self._size

    def _written(self, start: int, count: int) -> Iterable[int]:
        filled, last = (start + count) // self._size - 1, (start + count - 1) // self._size
        return (filled, last) if start // self._size <= filled < last else (last,)
