"""Adds guessed tokens to steps that only decode, and keeps those that stand."""

from itertools import repeat

from msgspec.structs import replace

from tailrace.backends.interface import BackendInfo, Step, StepResult
from tailrace.config import LlmArgs
from tailrace.engine.messages import EngineStats, SequenceUpdate
from tailrace.engine.scheduler import Flight, Scheduler
from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.speculator import Speculator


class SpeculatingScheduler(Scheduler):
    """Each step is complete before the next is scheduled."""

    def __init__(self, info: BackendInfo, args: LlmArgs, speculator: Speculator) -> None:
        super().__init__(info, args)
        self._speculator = speculator
        self._only_decodes = False
        self._drafted = self._accepted = 0

    def stats(self) -> EngineStats:
        return replace(super().stats(), drafted=self._drafted, accepted=self._accepted)

    def schedule(self) -> Step:
        step, sequences = super().schedule(), self._flight.sampled
        self._only_decodes = 0 < len(sequences) == sum(step.counts) and not step.scored
        if self._only_decodes:
            step.drafts = self._speculator.propose(
                sequences, self._pacer.expected_seconds(), self._tokens_left
            )
            for chunk, drafts in enumerate(step.drafts):
                del drafts[self._make_room(sequences[chunk], len(drafts)) :]
                step.counts[chunk] += len(drafts)
            step.sampled = [chunk for chunk, count in enumerate(step.counts) for _ in range(count)]
        return step

    def _make_room(self, sequence: Sequence, count: int) -> int:
        """For as many guesses as the free blocks hold."""
        size, recent = self._block_size, self._recent
        count = min(count, (len(sequence.blocks) + self._pool.available) * size - sequence.computed)
        if recent and (
            count := recent.longest_chunk(sequence, sequence.computed, count, recent.pool.available)
        ):
            recent.provide(sequence, count, self._step)
        while len(sequence.blocks) * size < sequence.computed + count:
            self._add_block(sequence)
        return count

    def _advance(self, flight: Flight, result: StepResult, seconds: float) -> list[SequenceUpdate]:
        """A row stands, and counts as computed, if each guess up to it is the token drawn in its place."""
        if self._only_decodes:
            self._speculator.learn(len(result.tokens) / len(flight.sampled), seconds)
        updates, row = [], 0
        for sequence, drafts in zip(flight.sampled, self._step.drafts or repeat([]), strict=False):
            first, row = row, row + 1 + len(drafts)
            if sequence.has_ended:
                continue
            updates.append(update := sequence.advance(result.tokens[first], result.scores.get(first)))
            for index, guess in enumerate(drafts, first + 1):
                if update.finish_reason or guess != sequence.tokens[-1]:
                    break
                self._accepted += 1
                sequence.computed, sequence.length = sequence.length, sequence.length + 1
                if not sequence.computed % self._block_size:
                    self._publish(sequence, sequence.computed // self._block_size - 1)
                update.absorb(sequence.advance(result.tokens[index], result.scores.get(index)))
            self._drafted += len(drafts)
            self._speculator.settle(sequence, update.tokens)
            if update.finish_reason:
                self._end(sequence)
            elif self._recent and drafts:
                self._recent.release_ahead(sequence)
        return updates

    def _retire(self, sequence: Sequence) -> None:
        super()._retire(sequence)
        self._speculator.forget(sequence)
