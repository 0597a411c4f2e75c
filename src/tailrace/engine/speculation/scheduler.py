"""Adds guessed tokens to steps that only decode, and keeps those that stand."""

from msgspec.structs import replace

from tailrace.backends.interface import BackendInfo, Step, StepResult
from tailrace.config import LlmArgs
from tailrace.engine.beams import BeamScheduler
from tailrace.engine.messages import EngineStats, SequenceUpdate
from tailrace.engine.scheduler import Flight
from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.rollback import Rollback
from tailrace.engine.speculation.speculator import Speculator


class SpeculatingScheduler(BeamScheduler):
    """Each step is complete before the next is scheduled."""

    def __init__(self, info: BackendInfo, args: LlmArgs, speculator: Speculator) -> None:
        super().__init__(info, args)
        self._speculator = speculator
        self._rollback = (
            Rollback(self._recent.pool, info.block_size) if self._recent and info.has_states else None
        )
        self._only_decodes = False
        self._drafted = self._accepted = 0

    def stats(self) -> EngineStats:
        return replace(super().stats(), drafted=self._drafted, accepted=self._accepted)

    def schedule(self) -> Step:
        step, sequences = super().schedule(), self._flight.sampled
        if self._rollback:
            self._rollback.tell(step)
        self._only_decodes = 0 < len(sequences) == sum(step.counts) and not (
            step.scored or step.admissions or self._searches
        )
        if self._only_decodes:
            price = self._pacer.expected_seconds()
            step.drafts = self._speculator.propose(sequences, price, self._tokens_left)
            for chunk, drafts in enumerate(step.drafts):
                del drafts[self._make_room(sequences[chunk], len(drafts)) :]
                step.counts[chunk] += len(drafts)
            if not any(step.drafts):
                step.drafts = []
            step.sampled = [chunk for chunk, count in enumerate(step.counts) for _ in range(count)]
        return step

    def _make_room(self, sequence: Sequence, count: int) -> int:
        """For as many guesses as the free blocks hold."""
        size, recent = self._block_size, self._recent
        if self._rollback:
            return self._rollback.prepare(sequence, count, self._step)
        count = min(count, (len(sequence.blocks) + self._pool.available) * size - sequence.computed)
        if recent and (
            count := recent.longest_chunk(sequence, sequence.computed, count, recent.pool.available)
        ):
            recent.provide(sequence, count, self._step)
        while len(sequence.blocks) * size < sequence.computed + count:
            self._add_block(sequence)
        return count

    def _advance(self, flight: Flight, result: StepResult, seconds: float) -> list[SequenceUpdate]:
        if not self._only_decodes:
            return super()._advance(flight, result, seconds)
        self._speculator.learn(len(result.tokens), seconds)
        updates, row = [], 0
        for chunk, sequence in enumerate(flight.sampled):
            drafts = self._step.drafts[chunk] if self._step.drafts else []
            if not sequence.has_ended:
                updates.append(self._verify(sequence, drafts, result, row))
            row += 1 + len(drafts)
        return updates

    def _verify(self, sequence: Sequence, drafts: list[int], result: StepResult, row: int) -> SequenceUpdate:
        """A row stands if each guess up to it is the token drawn in its place."""
        update, standing = sequence.advance(result.tokens[row], result.scores.get(row)), 0
        for index, guess in enumerate(drafts, row + 1):
            if update.finish_reason or guess != sequence.tokens[-1]:
                break
            standing += 1
            update.absorb(sequence.advance(result.tokens[index], result.scores.get(index)))
        self._speculator.settle(sequence, update.tokens)
        if drafts:
            self._drafted += len(drafts)
            self._accepted += standing
            sequence.length += standing
            if self._rollback is None or self._rollback.settle(sequence, is_kept=standing == len(drafts)):
                self._count_as_computed(sequence, standing)
        if update.finish_reason:
            self._end(sequence)
        return update

    def _count_as_computed(self, sequence: Sequence, count: int) -> None:
        start, size = sequence.computed, self._block_size
        sequence.computed += count
        for index in range(start // size, sequence.computed // size):
            self._publish(sequence, index)
        if self._recent:
            self._recent.release_ahead(sequence)

    def _retire(self, sequence: Sequence) -> None:
        if self._rollback:
            self._rollback.forget(sequence)
        super()._retire(sequence)
        self._speculator.forget(sequence)
