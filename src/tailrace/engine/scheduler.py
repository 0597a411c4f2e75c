"""Decides which tokens of which sequences each step computes.

A sequence needs its tokens from `computed` on. Prefill, decode, a cache hit and recomputing after a
preemption differ only in how many those are. Sequences start in order of arrival.
"""

import math
from collections import OrderedDict

from tailrace.backends.interface import NO_TOKEN, Admission, BackendInfo, Step, StepResult
from tailrace.config import LlmArgs
from tailrace.engine.block_pool import BlockPool
from tailrace.engine.messages import EngineStats, SequenceRequest, SequenceUpdate
from tailrace.engine.pacer import Pacer
from tailrace.engine.sequence import Sequence

NOT_FINITE = "The model's logits are not finite, or every token is ruled out."


class Scheduler:
    """Calls alternate: `schedule`, then `complete`. `add` and `abort` come between steps."""

    def __init__(self, info: BackendInfo, args: LlmArgs) -> None:
        self._block_size = info.block_size
        self._max_tokens = info.max_num_tokens
        self._may_chunk = args.enable_chunked_prefill
        self._reuses = args.kv_cache_config.enable_block_reuse
        self._reserves = args.scheduler_config.capacity_scheduler_policy == "GUARANTEED_NO_EVICT"
        self._pool = BlockPool(info.block_count, args.kv_cache_config.max_reuse_bytes // info.block_bytes)
        self._pacer = Pacer(info.cost, args.scheduler_config.target_step_ms / 1000)
        # No more run than one step has tokens for, so that each of them decodes in every step.
        self._free_slots = list(reversed(range(min(args.max_batch_size, info.max_num_tokens))))
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}  # the oldest first
        self._preemptions = 0
        self._steps = 0

        self._step = Step()
        self._chunks: list[Sequence] = []
        self._tokens_left = 0

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    def add(self, request: SequenceRequest) -> None:
        self._waiting[request.id] = Sequence(request)

    def abort(self, sequence_id: int) -> None:
        self._waiting.pop(sequence_id, None)
        if sequence_id in self._running:
            self._retire(self._running[sequence_id])

    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self._running),
            waiting=len(self._waiting),
            blocks_in_use=self._pool.held,
            blocks_cached=self._pool.reusable,
            blocks_total=self._pool.size,
            preemptions=self._preemptions,
            steps=self._steps,
        )

    def schedule(self) -> Step:
        """Never empty while there is work: the oldest sequence can always have the whole pool."""
        self._step, self._chunks, self._tokens_left = Step(), [], self._max_tokens
        self._grow_running()

        prefilling = []
        for sequence in self._running.values():
            if sequence.computed == len(sequence.tokens) - 1:
                self._compute(sequence, 1)
            else:
                prefilling.append(sequence)
        is_watched = not all(sequence.request.offline for sequence in self._chunks)
        self._pacer.begin_step(len(self._chunks), sum(self._step.starts), is_watched)

        # Every other step, short prompts go first, or they would wait out the whole of a long one.
        if prefilling and self._steps % 2:
            prefilling.sort(key=lambda sequence: sequence.uncomputed)
            self._admit_waiting(most_tokens=prefilling[0].uncomputed // 2)
        # Once a prompt is cut, the step is full.
        if all(self._prefill(each, self._chunk_size(each, each.computed)) for each in prefilling):
            self._admit_waiting()
        return self._step

    def complete(self, result: StepResult, seconds: float) -> list[SequenceUpdate]:
        self._steps += 1
        self._pacer.end_step(seconds)
        step, chunks = self._step, self._chunks
        updates: dict[Sequence, SequenceUpdate] = {}

        def fail(sequence: Sequence) -> None:
            updates[sequence] = SequenceUpdate(
                sequence.request.id, [], finish_reason="error", error=NOT_FINITE
            )

        for (chunk, _, _), scores in zip(step.scored, result.prompt_scores, strict=True):
            if scores is None:
                fail(chunks[chunk])
            else:
                chunks[chunk].prompt_scores += scores
        for index, (chunk, token) in enumerate(zip(step.sampled, result.tokens, strict=True)):
            if token == NO_TOKEN:
                fail(chunks[chunk])
            elif chunks[chunk] not in updates:
                updates[chunks[chunk]] = chunks[chunk].advance(token, result.scores.get(index))
        if len(step.sampled) < len(chunks):
            for sequence in chunks:
                if sequence.computed == len(sequence.tokens) and sequence not in updates:
                    updates[sequence] = sequence.advance(None, None)

        for sequence, update in updates.items():
            if update.finish_reason:
                self._retire(sequence)
        return list(updates.values())

    def _grow_running(self) -> None:
        """Finds room for each sequence's newest token, at the cost of the youngest sequences."""
        for sequence in [
            s for s in self._running.values() if len(s.tokens) > len(s.blocks) * self._block_size
        ]:
            while sequence.blocks and not self._pool.available:
                self._preempt(next(reversed(self._running.values())))
            if sequence.blocks:
                block = self._pool.allocate()
                self._step.new_blocks.append((sequence.slot, len(sequence.blocks), [block]))
                sequence.blocks.append(block)

    def _admit_waiting(self, most_tokens: float = math.inf) -> None:
        while self._waiting and self._free_slots:
            if not self._admit(next(iter(self._waiting.values())), most_tokens):
                break

    def _admit(self, sequence: Sequence, most_tokens: float) -> bool:
        """Starts the sequence if there is room. True if the step may take still more."""
        request, size = sequence.request, self._block_size
        # A row must be computed to give logits: the last one, and any that scores the next token.
        reusable = ((sequence.next_to_score or len(sequence.tokens)) - 1) // size if self._reuses else 0
        shared = self._pool.match(sequence.block_key(index, size) for index in range(reusable))
        length = max(len(sequence.tokens), len(request.prompt) + request.max_tokens if self._reserves else 0)
        fresh = -(-length // size) - len(shared)
        # Leaves each running sequence a block to grow into, or the newcomer would soon be preempted.
        headroom = 0 if self._reserves else len(self._running)
        if fresh + self._pool.count_unheld(shared) + headroom > self._pool.available:
            return False
        count = self._chunk_size(sequence, len(shared) * size)
        if not count or len(sequence.tokens) - len(shared) * size > most_tokens:
            return False

        self._pool.acquire(shared)
        sequence.blocks = shared + [self._pool.allocate() for _ in range(fresh)]
        sequence.computed = len(shared) * size
        sequence.slot = self._free_slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._running[request.id] = self._waiting.pop(request.id)
        admission = Admission(sequence.slot, sequence.tokens.copy(), len(request.prompt), request.sampling)
        self._step.admissions.append(admission)
        self._step.new_blocks.append((sequence.slot, 0, sequence.blocks.copy()))
        return self._prefill(sequence, count)

    def _chunk_size(self, sequence: Sequence, start: int) -> int:
        needed = len(sequence.tokens) - start
        affordable = self._pacer.affordable(start, sequence.next_to_score is not None)
        if self._may_chunk:
            return min(needed, self._tokens_left, affordable)
        return needed if affordable and needed <= self._tokens_left else 0

    def _prefill(self, sequence: Sequence, count: int) -> bool:
        """True if that was the rest of the sequence."""
        if count:
            self._pacer.spend(sequence.computed, count, sequence.next_to_score is not None)
            self._compute(sequence, count)
        return sequence.computed == len(sequence.tokens)

    def _compute(self, sequence: Sequence, count: int) -> None:
        step, chunk, start, size = self._step, len(self._chunks), sequence.computed, self._block_size
        end = sequence.computed = start + count
        self._tokens_left -= count
        self._chunks.append(sequence)
        step.slots.append(sequence.slot)
        step.starts.append(start)
        step.counts.append(count)
        if end == len(sequence.tokens) and sequence.request.max_tokens:
            step.sampled.append(chunk)
        if (first := sequence.next_to_score) is not None and first <= end:
            step.scored.append((chunk, first, min(end + 1, len(sequence.request.prompt))))
        if self._reuses and start // size < end // size:
            # Published before they are written: each layer stores all of a step's rows before any
            # of them attends, so the choices of one prompt share it within the same step.
            for index in range(start // size, end // size):
                self._pool.publish(sequence.blocks[index], sequence.block_key(index, size))

    def _preempt(self, sequence: Sequence) -> None:
        self._retire(sequence)
        self._preemptions += 1
        self._waiting[sequence.request.id] = sequence
        self._waiting.move_to_end(sequence.request.id, last=False)

    def _retire(self, sequence: Sequence) -> None:
        del self._running[sequence.request.id]
        self._pool.release(sequence.blocks)
        self._free_slots.append(sequence.slot)
        sequence.blocks = []
