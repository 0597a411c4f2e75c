"""Holds blocks under a lease while they are read out of a pool, or written into one.

A sender's lease begins when a request with `handed_positions` has been computed, and has its id. A receiver
calls `reserve`, `write` for each piece and `seal`, and then submits the requests that name the lease. It ends
when the last of them starts, or with `release`.

Leases are given up before anything is preempted, so each call says whether its lease was still there. A
sequence whose lease is gone starts like any other. Only `seal` offers a received block for reuse.
"""

from collections.abc import Sequence as Blocks
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from tailrace.backends.interface import BackendInfo, Step
from tailrace.config import LlmArgs
from tailrace.engine.handover.pieces import Piece, recent_indices
from tailrace.engine.messages import SequenceRequest
from tailrace.engine.scheduler import Scheduler, Start
from tailrace.engine.sequence import Sequence


class BlockMemory(Protocol):
    """A backend with a `block_format`. Both calls come after all steps that have been submitted."""

    def read_blocks(self, is_recent: bool, blocks: Blocks[int]) -> bytes: ...

    def write_blocks(self, is_recent: bool, blocks: Blocks[int], data: bytes) -> None: ...


class Found(NamedTuple):
    """What the prefix cache has of a prompt."""

    positions: int
    """That a sequence could start after."""
    blocks: int
    """Of the whole pool, which may have more than that."""


@dataclass
class Lease:
    holder: Sequence
    """It never runs. Its blocks hold its `computed` positions."""
    heirs: set[int] = field(default_factory=set)
    """The waiting sequences that will start from it."""

    def blocks_of(self, piece: Piece) -> list[int]:
        table = self.holder.recent if piece.is_recent else self.holder.blocks
        return [table[index] for index in piece.indices]


class LeasingScheduler(Scheduler):
    memory: BlockMemory

    def __init__(self, info: BackendInfo, args: LlmArgs) -> None:
        super().__init__(info, args)
        self._recent_info = info.recent
        self._leases: dict[int, Lease] = {}  # the oldest first
        self._to_keep: set[int] = set()
        self._waits_for_lease = False

    @property
    def has_work(self) -> bool:
        return super().has_work and not self._waits_for_lease

    def schedule(self) -> Step:
        self._waits_for_lease = False
        while not (step := super().schedule()).slots and self._waiting and self._leases and not self._flights:
            if not all(lease.heirs for lease in self._leases.values()):
                self._waits_for_lease = True  # It is in transit, which its caller bounds in time.
                break
            self.release(next(reversed(self._leases)))
        return step

    def find(self, request: SequenceRequest) -> Found:
        sequence = Sequence(request)
        most = (sequence.length - 1) // self._block_size
        return Found(super()._find_start(sequence).computed, len(self._cached(sequence, most)))

    def reserve(
        self, request: SequenceRequest, first_block: int, cached_tokens: int
    ) -> Literal["reserved", "full", "evicted"]:
        """For all of the prompt but its last token. The blocks before `first_block` must still be cached."""
        holder, size, recent = Sequence(request), self._block_size, self._recent
        holder.computed, holder.cached_tokens = holder.length - 1, cached_tokens
        if len(shared := self._cached(holder, first_block)) < first_block:
            return "evicted"
        fresh = -(-holder.computed // size) - first_block
        indices = recent_indices(self._recent_info, size, holder.computed)
        # Each request that waits has its turn first, and what runs needs room to grow.
        ahead = list(self._queue.first_of_each_group())
        promised = sum(map(self._blocks_to_start, ahead)) + len(self._running)
        if fresh + self._pool.count_unheld(shared) + promised > self._pool.available:
            return "full"
        if recent and len(indices) + len(self._running) + len(ahead) > recent.pool.available:
            return "full"
        self._pool.acquire(shared)
        holder.blocks = shared + [self._pool.allocate() for _ in range(fresh)]
        holder.recent = {index: recent.pool.allocate() for index in indices} if recent else {}
        self._leases[request.id] = Lease(holder)
        return "reserved"

    def read(self, lease_id: int, piece: Piece) -> bytes | None:
        lease = self._leases.get(lease_id)
        return self.memory.read_blocks(piece.is_recent, lease.blocks_of(piece)) if lease else None

    def write(self, lease_id: int, piece: Piece, data: bytes) -> bool:
        if lease := self._leases.get(lease_id):
            self.memory.write_blocks(piece.is_recent, lease.blocks_of(piece), data)
        return lease is not None

    def seal(self, lease_id: int) -> bool:
        """Every piece has been written."""
        if lease := self._leases.get(lease_id):
            for index in range(lease.holder.computed // self._block_size):
                self._publish(lease.holder, index)
        return lease is not None

    def release(self, lease_id: int) -> None:
        """Harmless if it has ended, and forestalls one that has not begun."""
        self._to_keep.discard(lease_id)
        self._waits_for_lease = False
        if lease := self._leases.pop(lease_id, None):
            self._pool.release(lease.holder.blocks)
            if self._recent:
                self._recent.retire(lease.holder)

    def _enqueue(self, sequence: Sequence, parent: Sequence | None = None) -> None:
        super()._enqueue(sequence, parent)
        request, self._waits_for_lease = sequence.request, False
        if request.handed_positions:
            self._to_keep.add(request.id)
        if request.lease in self._leases:
            self._leases[request.lease].heirs.add(request.id)

    def _cached(self, sequence: Sequence, most_blocks: int) -> list[int]:
        indices = range(most_blocks if self._reuses else 0)
        return self._pool.match(sequence.block_key(index, self._block_size) for index in indices)

    def _lease_of(self, sequence: Sequence) -> Lease | None:
        lease = None if sequence.request.lease is None else self._leases.get(sequence.request.lease)
        return lease if lease and sequence.id in lease.heirs else None

    def _blocks_to_start(self, sequence: Sequence) -> int:
        lease = self._lease_of(sequence)
        length = sequence.last_computed if self._reserves else sequence.length
        return -(-length // self._block_size) - (lease.holder.computed // self._block_size if lease else 0)

    def _is_watched(self, decoding: list[Sequence]) -> bool:
        return bool(self._leases) or super()._is_watched(decoding)  # Blocks move only between steps.

    def _find_start(self, sequence: Sequence) -> Start:
        if (lease := self._lease_of(sequence)) is None:
            return super()._find_start(sequence)
        return self._start_after(lease.holder)

    def _admit(self, sequence: Sequence, most_tokens: float) -> bool:
        may_take_more = super()._admit(sequence, most_tokens)
        if sequence.blocks and (lease := self._lease_of(sequence)):
            sequence.cached_tokens = lease.holder.cached_tokens
            self._copy_unfilled_block(lease.holder, sequence)
            self._disinherit(sequence)
        return may_take_more

    def _disinherit(self, sequence: Sequence) -> None:
        if lease := self._lease_of(sequence):
            lease.heirs.remove(sequence.id)
            if not lease.heirs:
                self.release(lease.holder.id)

    def _make_way(self) -> None:
        if self._leases:
            self.release(next(reversed(self._leases)))
        else:
            super()._make_way()

    def _end(self, sequence: Sequence) -> None:
        self._waits_for_lease = False
        self._disinherit(sequence)
        super()._end(sequence)

    def _retire(self, sequence: Sequence) -> None:
        if sequence.id in self._to_keep and sequence.computed == sequence.last_computed:
            self._to_keep.remove(sequence.id)
            self._keep(sequence)
        super()._retire(sequence)

    def _keep(self, sequence: Sequence) -> None:
        holder, size = Sequence(sequence.request), self._block_size
        holder.computed = sequence.request.handed_positions
        holder.blocks = sequence.blocks[: -(-holder.computed // size)]
        self._pool.acquire(holder.blocks)
        if self._recent:
            indices = recent_indices(self._recent_info, size, holder.computed)
            holder.recent = {index: sequence.recent[index] for index in indices}
            self._recent.pool.acquire(holder.recent.values())
        self._leases[sequence.id] = Lease(holder)


def leasing(kind: type[Scheduler], memory: BlockMemory, *arguments: Any) -> LeasingScheduler:
    """A scheduler of that kind with leases beneath it, so that a beam takes one as any sequence does."""
    scheduler: LeasingScheduler = type(kind.__name__, (kind, LeasingScheduler), {})(*arguments)
    scheduler.memory = memory
    return scheduler
