"""Decides which tokens of which sequences each step computes.

A sequence needs its tokens from `computed` on. Prefill, decode, a cache hit and recomputing after a
preemption differ only in how many those are. `FairQueue` decides who starts and who is preempted.

A step may be scheduled while the one before it runs. It then decodes tokens that only the backend
knows yet, and a row that turns out to lie past a stop is dropped. Blocks and slots may be given away
while a step in flight still uses them, because a backend runs its steps in order.
"""

import itertools
import math
from collections import deque
from typing import NamedTuple, Protocol

import msgspec

from tailrace.backends.interface import Admission, BackendInfo, Step, StepResult
from tailrace.backends.sizing import reusable_blocks
from tailrace.config import LlmArgs
from tailrace.engine.block_pool import BlockPool
from tailrace.engine.fair_queue import FairQueue
from tailrace.engine.messages import BlockChange, EngineStats, SequenceRequest, SequenceUpdate
from tailrace.engine.pacer import Pacer
from tailrace.engine.recent_blocks import RecentBlocks, StateBlocks
from tailrace.engine.sequence import Sequence


class Flight(msgspec.Struct):
    """The sequences that a scheduled step's result is about."""

    sampled: list[Sequence] = []
    scored: list[Sequence] = []
    ending: list[Sequence] = []
    """They want no tokens, and their prompts end in this step."""
    price: float | None = None


class Holder(Protocol):
    """Has the blocks of `computed` positions, for other sequences to go on from."""

    blocks: list[int]
    recent: dict[int, int]
    computed: int


class Start(NamedTuple):
    """What a waiting sequence need not compute: the full blocks of each pool, and how many positions."""

    blocks: list[int]
    recent: dict[int, int]
    computed: int


class Scheduler:
    """Each step from `schedule` is later given to `complete`, in order. At most two are in flight."""

    def __init__(self, info: BackendInfo, args: LlmArgs) -> None:
        self._block_size = info.block_size
        self._block_bytes = info.block_bytes
        self._max_tokens = info.max_num_tokens
        self._encodes = info.task != "generate"
        self._may_chunk = args.enable_chunked_prefill and not self._encodes
        self._reuses = args.kv_cache_config.enable_block_reuse and info.reuses_blocks
        self._keeps_images_whole = info.keeps_images_whole
        self._reserves = args.scheduler_config.capacity_scheduler_policy == "GUARANTEED_NO_EVICT"
        self._most_adapters = args.lora_config.max_loras if args.lora_config else None
        self._pool = BlockPool(
            info.block_count, reusable_blocks(args, info.device, info.block_bytes, info.recent)
        )
        self._recent: RecentBlocks | None = None
        if info.recent:
            self._recent = (RecentBlocks if info.recent.window else StateBlocks)(info.recent, info.block_size)
        self._pacer = Pacer(info.cost, args.scheduler_config.target_step_ms / 1000)
        # No more run than one step has tokens for, so that each of them decodes in every step.
        self._free_slots = list(reversed(range(min(args.max_batch_size, info.max_num_tokens))))
        self._queue = FairQueue(len(self._free_slots), info.block_count, info.max_num_tokens)
        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}  # the oldest first
        self._preemptions = 0
        self._steps = 0

        self._flights: deque[Flight] = deque()
        self._guided: list[Sequence] = []
        self._unpublished: list[tuple[Sequence, int]] = []  # blocks whose last token was not known yet

        self._step, self._flight = Step(), Flight()
        self._tokens_left = 0

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting or self._flights)

    @property
    def steps_in_flight(self) -> int:
        return len(self._flights)

    def add(self, request: SequenceRequest) -> None:
        self._enqueue(Sequence(request))

    def abort(self, sequence_id: int) -> None:
        if sequence := self._running.get(sequence_id) or self._waiting.get(sequence_id):
            self._end(sequence)

    def watch_blocks(self) -> None:
        self._pool.watch()

    def take_block_changes(self) -> list[BlockChange] | None:
        return self._pool.take_changes()

    def stats(self) -> EngineStats:
        held, recent = self._pool.held, self._recent
        filled = (held + self._pool.reusable) * self._block_bytes
        if recent:
            filled += recent.bytes_filled
            # The fuller pool is the one that makes requests wait.
            held = max(held, -(-recent.pool.held * self._pool.size // recent.pool.size))
        return EngineStats(
            running=len(self._running),
            waiting=len(self._waiting),
            blocks_in_use=held,
            blocks_cached=min(self._pool.reusable, self._pool.size - held),
            blocks_total=self._pool.size,
            bytes_filled=filled,
            preemptions=self._preemptions,
            steps=self._steps,
        )

    def schedule(self) -> Step:
        """Empty only if there is no work, or it all waits on a step in flight. That needs no `complete`."""
        self._step, self._flight, self._tokens_left = Step(), Flight(), self._max_tokens
        unpublished, self._unpublished = self._unpublished, []
        for sequence, index in unpublished:
            if sequence.blocks:
                self._publish(sequence, index)
        if self._recent:
            self._recent.settle()
        if self._flights:
            for sequence in [s for s in self._running.values() if s.computed == s.last_computed]:
                self._retire(sequence)
        self._grow_running()
        if self._waiting and not self._reserves:
            self._share_room()

        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in self._running.values():
            is_decoding = sequence.prompt_length <= sequence.computed == sequence.length - 1
            (decoding if is_decoding else prefilling).append(sequence)
        self._decode(decoding)
        self._pacer.begin_step(len(decoding), sum(self._step.starts), self._is_watched(decoding))

        # Every other step, short prompts go first, or they would wait out the whole of a long one.
        if prefilling and self._steps % 2:
            prefilling.sort(key=lambda sequence: sequence.uncomputed)
            self._admit_waiting(most_tokens=prefilling[0].uncomputed // 2)
        # Once a prompt is cut, the step is full.
        if all(self._prefill(each, self._chunk_size(each, each.computed)) for each in prefilling):
            self._admit_waiting()
        if self._recent:
            self._recent.settle()
        if self._step.slots:
            self._flight.price = self._pacer.price()
            self._flights.append(self._flight)
            self._guided = [sequence for sequence in self._flight.sampled if sequence.guide]
            self._step.is_masked = bool(self._guided)
        return self._step

    def masks(self) -> dict[int, bytes]:
        """By slot, for the newest step, once all before it are complete. Any thread may compute them."""
        guided, self._guided = self._guided, []
        drafts = dict(zip(self._step.slots, self._step.drafts, strict=False))
        return {
            each.slot: each.guide.mask_after(each.tokens, drafts.get(each.slot, ()))
            for each in guided
            if each.guide and not each.has_ended
        }

    def complete(self, result: StepResult, seconds: float) -> list[SequenceUpdate]:
        flight = self._flights.popleft()
        self._steps += 1
        self._pacer.learn(flight.price, seconds)

        updates = []
        for sequence, scores in zip(flight.scored, result.prompt_scores, strict=True):
            if scores is not None:
                sequence.prompt_scores += scores
            elif not sequence.has_ended:
                updates.append(sequence.fail())
                self._end(sequence)
        updates += self._advance(flight, result, seconds)
        for index, sequence in enumerate(flight.ending):
            if not sequence.has_ended:
                updates.append(
                    sequence.end_with(result.encodings[index])
                    if self._encodes
                    else sequence.end_without_tokens()
                )
                self._end(sequence)
        return updates

    def _advance(self, flight: Flight, result: StepResult, seconds: float) -> list[SequenceUpdate]:
        updates = []
        score_of = result.scores.get
        for index, (sequence, token) in enumerate(zip(flight.sampled, result.tokens, strict=True)):
            if not sequence.has_ended:
                updates.append(update := sequence.advance(token, score_of(index)))
                if update.finish_reason:
                    self._end(sequence)
        return updates

    def _enqueue(self, sequence: Sequence, parent: Sequence | None = None) -> None:
        self._waiting[sequence.id] = sequence
        self._queue.add(sequence, parent)

    def _is_watched(self, decoding: list[Sequence]) -> bool:
        """Whether somebody waits for this step's end, so that it must be short."""
        return not all(sequence.request.offline for sequence in decoding)

    def _grow_running(self) -> None:
        """Finds room for each sequence's next token, by preemption if need be."""
        size, recent, running = self._block_size, self._recent, self._running.values()
        if recent:
            for sequence in running:
                recent.release_passed(sequence)
        for sequence in [
            s for s in running if s.length > len(s.blocks) * size or (recent and recent.lacks_next(s))
        ]:
            pools = [self._pool] if (grows := sequence.length > len(sequence.blocks) * size) else []
            pools += [recent.pool] if recent and recent.lacks_next(sequence) else []
            while sequence.blocks and not all(pool.available for pool in pools):
                self._make_way()
            if sequence.blocks and grows:
                self._add_block(sequence)
            if sequence.blocks and recent:
                recent.provide(sequence, 1, self._step)

    def _add_block(self, sequence: Sequence) -> None:
        block = self._pool.allocate()
        self._step.new_blocks.append((sequence.slot, len(sequence.blocks), [block]))
        sequence.blocks.append(block)
        sequence.own_blocks += 1
        self._queue.charge(sequence.group, blocks=1)

    def _share_room(self) -> None:
        """Preempts sequences of large groups so that the next sequence of each smaller group fits.

        It comes before any row is scheduled, since a sequence with a row in this step cannot be preempted.
        """
        slots = blocks = tokens = 0  # for those that are ahead
        for sequence in self._queue.first_of_each_group():
            if tokens >= self._max_tokens or not self._may_get_room(sequence):
                return
            while True:
                start = self._find_start(sequence)
                needed = self._blocks_needed(sequence, start)
                lacks_blocks = not self._has_blocks_for(sequence, start, blocks + slots)
                if slots < len(self._free_slots) and not lacks_blocks:
                    break
                if not self._make_way_for(sequence, needed, lacks_blocks):
                    return
                self._queue.ran_out_of_room(slots + 1)
            slots, blocks, tokens = slots + 1, blocks + needed, tokens + sequence.length - start.computed

    def _may_get_room(self, sequence: Sequence) -> bool:
        """A quick test, which spares most steps the search of the prefix cache."""
        return self._queue.victim_for(sequence, 0) is not None and self._has_adapter_room(sequence)

    def _make_way_for(self, sequence: Sequence, blocks: int, lacks_blocks: bool) -> bool:
        """False if nothing more can fairly be taken from other groups."""
        if victim := self._queue.victim_for(sequence, blocks):
            self._preempt(victim)
        return victim is not None

    def _decode(self, sequences: list[Sequence]) -> None:
        """`_compute` of one token each, at a cost that hundreds of sequences can pay in every step."""
        step, size = self._step, self._block_size
        step.slots = [sequence.slot for sequence in sequences]
        step.starts = [sequence.computed for sequence in sequences]
        step.counts = [1] * len(sequences)
        step.sampled = list(range(len(sequences)))
        self._flight.sampled += sequences
        self._tokens_left -= len(sequences)
        for sequence in sequences:
            end = sequence.computed = sequence.length
            sequence.length = end + 1
            if not end % size:
                self._publish(sequence, end // size - 1)

    def _admit_waiting(self, most_tokens: float = math.inf) -> None:
        while self._waiting and (sequence := self._next_to_admit()) and self._admit(sequence, most_tokens):
            pass

    def _next_to_admit(self) -> Sequence | None:
        queue = self._queue
        if self._free_slots and self._has_adapter_room(first := queue.first()):
            return first
        queue.ran_out_of_room()
        if not self._free_slots:
            return None
        # While a request waits for room for its adapter, one that has just got in may still fill the batch.
        # Otherwise two large requests would take turns with one sequence each.
        return next(filter(self._has_adapter_room, itertools.chain([queue.first()], queue.filling())), None)

    def _admit(self, sequence: Sequence, most_tokens: float) -> bool:
        """Starts the sequence if there is room. True if the step may take still more."""
        request, recent = sequence.request, self._recent
        if len(sequence.tokens) < sequence.length:  # Preempted just now, with a token on its way.
            return False
        shared, shared_recent, computed = start = self._find_start(sequence)
        if not self._has_blocks_for(sequence, start):
            self._queue.ran_out_of_room()
            return False
        recent_taken = recent.pool.count_unheld(shared_recent.values()) if recent else 0
        count = self._chunk_size(sequence, computed, recent_taken)
        if not count or len(sequence.tokens) - computed > most_tokens:
            self._queue.ran_out_of_tokens()
            return False

        own_blocks = self._blocks_needed(sequence, start)
        self._pool.acquire(shared)
        fresh = -(-self._length_to_hold(sequence) // self._block_size) - len(shared)
        sequence.blocks = shared + [self._pool.allocate() for _ in range(fresh)]
        sequence.computed = computed
        sequence.slot = self._free_slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._running[request.id] = self._waiting.pop(request.id)
        self._queue.start(sequence, own_blocks)
        admission = Admission(
            sequence.slot,
            sequence.tokens.tolist(),
            len(request.prompt),
            request.sampling,
            request.second_text,
            request.images,
            request.adapter,
        )
        self._step.admissions.append(admission)
        self._step.new_blocks.append((sequence.slot, 0, sequence.blocks.copy()))
        if recent:
            recent.admit(sequence, shared_recent, self._step)
        if not (is_whole := self._prefill(sequence, count)):
            self._queue.ran_out_of_tokens()
        return is_whole

    def _length_to_hold(self, sequence: Sequence) -> int:
        """The positions that it needs blocks for in order to start."""
        reserved = sequence.prompt_length + sequence.request.max_tokens if self._reserves else 0
        return max(len(sequence.tokens), reserved)

    def _blocks_needed(self, sequence: Sequence, start: Start) -> int:
        """How many of the pool's available blocks it would take."""
        fresh = -(-self._length_to_hold(sequence) // self._block_size) - len(start.blocks)
        return fresh + self._pool.count_unheld(start.blocks)

    def _has_blocks_for(self, sequence: Sequence, start: Start, promised: int = 0) -> bool:
        """`promised` blocks of the first pool are for others."""
        if recent := self._recent:
            length = self._length_to_hold(sequence)
            fresh = -(-length // self._block_size) - len(start.blocks)
            taken = fresh + recent.pool.count_unheld(start.recent.values())
            if not self._has_recent_room(recent, length, taken):
                return False
        # Leaves each running sequence a block to grow into, or the newcomer would soon be preempted.
        headroom = 0 if self._reserves else len(self._running)
        return self._blocks_needed(sequence, start) + headroom + promised <= self._pool.available

    def _find_start(self, sequence: Sequence) -> Start:
        size = self._block_size
        # A row must be computed to give logits: the last one, and any that scores the next token.
        reusable = ((sequence.next_to_score or len(sequence.tokens)) - 1) // size if self._reuses else 0
        shared = self._pool.match(sequence.block_key(index, size) for index in range(reusable))
        if not self._recent:
            return Start(shared, {}, len(shared) * size)
        sequence.fork = len(shared) * size if self._may_chunk else 0
        resumable, shared_recent = self._recent.match(sequence, len(shared))
        return Start(shared[:resumable], shared_recent, resumable * size)

    def _start_after(self, holder: Holder) -> Start:
        """Shares the full blocks. Once the sequence is admitted, `_copy_unfilled_block` gives it the rest."""
        full = holder.computed // self._block_size
        recent = {index: block for index, block in holder.recent.items() if index < full}
        return Start(holder.blocks[:full], recent, holder.computed)

    def _copy_unfilled_block(self, holder: Holder, sequence: Sequence) -> None:
        """Each heir goes on to write into it, so it cannot be shared."""
        last, filled = divmod(holder.computed, self._block_size)
        if filled:
            self._step.copies.append((holder.blocks[last], sequence.blocks[last]))
        if filled and self._recent:
            self._step.recent_copies.append((holder.recent[last], sequence.recent[last]))

    def _has_adapter_room(self, sequence: Sequence) -> bool:
        if self._most_adapters is None or (adapter := sequence.request.adapter) is None:
            return True
        seated = {each.request.adapter.key for each in self._seated() if each.request.adapter}
        return len(seated | {adapter.key}) <= self._most_adapters

    def _seated(self) -> list[Sequence]:
        """Those that hold a slot."""
        return list(self._running.values())

    def _has_recent_room(self, recent: RecentBlocks, length: int, taken: int) -> bool:
        """`taken` is all that the newcomer would take from the pool, if it gave nothing back."""
        pool, running, held = recent.pool, self._running.values(), recent.most_held(length)
        if not self._reserves:
            return min(held, taken) + len(running) <= pool.available
        # Either bound is enough. The first counts shared blocks once, and the second counts on their return.
        if taken + sum(map(recent.still_to_take, running)) <= pool.available:
            return True
        promised = sum(recent.most_held(each.last_computed + 1) for each in running)
        return held <= min(pool.available, pool.size - promised)

    def _chunk_size(self, sequence: Sequence, start: int, recent_taken: int = 0) -> int:
        needed = count = sequence.length - start
        affordable = self._pacer.affordable(start, sequence.next_to_score is not None)
        if self._may_chunk:
            count = min(needed, self._tokens_left, affordable)
        if recent := self._recent:
            count = recent.longest_chunk(sequence, start, count, recent.pool.available - recent_taken)
        if not self._may_chunk:
            return needed if affordable and count == needed <= self._tokens_left else 0
        for image in sequence.request.images if self._keeps_images_whole and count else ():
            before, whole = image.rows[0] - start, image.rows[-1] + 1 - start
            if before < count < whole:
                return before if before > 0 else whole if whole <= self._tokens_left else 0
        return count

    def _prefill(self, sequence: Sequence, count: int) -> bool:
        """True if that was the rest of the sequence."""
        is_rest = count == sequence.uncomputed
        if count:
            self._pacer.spend(sequence.computed, count, sequence.next_to_score is not None)
            self._compute(sequence, count)
        return is_rest

    def _compute(self, sequence: Sequence, count: int) -> None:
        step, flight, start, size = self._step, self._flight, sequence.computed, self._block_size
        if self._recent:
            self._recent.provide(sequence, count, step)
        chunk = len(step.slots)
        end = sequence.computed = start + count
        self._tokens_left -= count
        step.slots.append(sequence.slot)
        step.starts.append(start)
        step.counts.append(count)
        if end == sequence.length and sequence.request.max_tokens:
            step.sampled.append(chunk)
            flight.sampled.append(sequence)
            sequence.length += 1
        elif end == sequence.length:
            flight.ending.append(sequence)
        if (first := sequence.next_to_score) is not None and first <= end:
            step.scored.append((chunk, first, min(end + 1, sequence.prompt_length)))
            flight.scored.append(sequence)
            sequence.next_to_score = end + 1 if end + 1 < sequence.prompt_length else None
        for index in range(start // size, end // size):
            self._publish(sequence, index)

    def _publish(self, sequence: Sequence, index: int) -> None:
        """Before the block is written: each layer stores all of a step's rows before any of them attends,
        so the choices of one prompt share it within the same step.
        """
        if not self._reuses:
            return
        size, origin = self._block_size, None
        if len(sequence.tokens) < (index + 1) * size:
            self._unpublished.append((sequence, index))
            return
        # A salted block is one tenant's secret, and a router would count on it for everyone.
        # Nor can a router tell one image from another by their placeholders, or know of adapters.
        is_public = sequence.request.cache_salt is None and sequence.request.adapter is None
        if is_public and not sequence.has_image_before((index + 1) * size):
            parent = sequence.block_key(index - 1, size) if index else None
            origin = parent, sequence.tokens[index * size : (index + 1) * size]
        self._pool.publish(sequence.blocks[index], sequence.block_key(index, size), origin)
        if self._recent:
            self._recent.publish(sequence, index)

    def _make_way(self) -> None:
        self._preempt(self._queue.victim_for_memory() or next(reversed(self._running.values())))

    def _preempt(self, sequence: Sequence) -> None:
        self._retire(sequence)
        self._preemptions += 1
        self._waiting[sequence.id] = sequence
        self._queue.put_back(sequence)
        # It may have got a block in this very step, and another sequence may yet get its slot.
        for changes in self._step.new_blocks, self._step.new_recent_blocks:
            changes[:] = [change for change in changes if change[0] != sequence.slot]

    def _end(self, sequence: Sequence) -> None:
        sequence.has_ended = True
        if self._waiting.pop(sequence.id, None):
            self._queue.remove(sequence)
        if sequence.id in self._running:
            self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        del self._running[sequence.id]
        self._queue.stop(sequence)
        self._pool.release(sequence.blocks)
        if self._recent:
            self._recent.retire(sequence)
        self._free_slots.append(sequence.slot)
        sequence.blocks = []
