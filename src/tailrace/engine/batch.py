"""One step from the scheduler's side: the rows that it holds, and what its result means for each sequence."""

from collections.abc import Iterator

from tailrace.backends.interface import NewSequence, Step, StepResult
from tailrace.engine.kv_cache_manager import KvCacheManager
from tailrace.engine.messages import SequenceUpdate
from tailrace.engine.sequence import Sequence


class Batch:
    """Adding a row counts it as computed at once, so the next step can be scheduled while this one runs."""

    def __init__(self, cache: KvCacheManager, block_size: int, max_tokens: int) -> None:
        self.step = Step()
        self.tokens_left = max_tokens
        self.expected_cost: float | None = None
        self._cache, self._block_size = cache, block_size
        self._sampled: list[Sequence] = []
        self._scored: list[Sequence] = []
        self._ending: list[Sequence] = []  # They want no tokens, and their prompts end in this step.

    def add_decodes(self, sequences: list[Sequence]) -> None:
        """Comes first. It is `add_chunk` of one token each, at a cost that hundreds can pay in every step."""
        step, size = self.step, self._block_size
        step.slots = [sequence.slot for sequence in sequences]
        step.starts = [sequence.computed for sequence in sequences]
        step.counts = [1] * len(sequences)
        step.sampled = list(range(len(sequences)))
        self._sampled += sequences
        self.tokens_left -= len(sequences)
        for sequence in sequences:
            end = sequence.computed = sequence.length
            sequence.length = end + 1
            if not end % size:
                self._cache.publish(sequence, [end // size - 1])

    def add_drafts(self, drafts: list[list[int]]) -> None:
        """Reserves rows for the decoding sequences' draft tokens. They count as computed only once accepted."""
        for chunk, tokens in enumerate(drafts):
            if tokens:
                del tokens[self._cache.reserve_drafts(self._sampled[chunk], len(tokens)) :]
                self.step.counts[chunk] += len(tokens)
                self.tokens_left -= len(tokens)
        self.step.drafts = drafts if any(drafts) else []

    def add_new_sequence(self, sequence: Sequence) -> None:
        request = sequence.request
        self.step.new_sequences.append(
            NewSequence(
                sequence.slot,
                sequence.tokens.tolist(),
                sequence.prompt_length,
                request.sampling,
                request.second_text,
                request.images,
                request.adapter,
            )
        )

    def add_chunk(self, sequence: Sequence, count: int) -> None:
        step, start, chunk = self.step, sequence.computed, len(self.step.slots)
        self._cache.allocate(sequence, count)
        end = sequence.computed = start + count
        self.tokens_left -= count
        step.slots.append(sequence.slot)
        step.starts.append(start)
        step.counts.append(count)
        if end == sequence.length and sequence.request.max_tokens:
            step.sampled.append(chunk)
            self._sampled.append(sequence)
            sequence.length += 1
        elif end == sequence.length:
            self._ending.append(sequence)
        if (first := sequence.next_to_score) is not None and first <= end:
            step.scored.append((chunk, first, min(end + 1, sequence.prompt_length)))
            self._scored.append(sequence)
            sequence.next_to_score = end + 1 if end + 1 < sequence.prompt_length else None
        self._cache.publish(sequence, range(start // self._block_size, end // self._block_size))

    def close(self) -> None:
        self._guided = [(row, sequence) for row, sequence in enumerate(self._sampled) if sequence.guide]
        self.step.is_masked = bool(self._guided)
        self._cache.end_step(self.step)

    def masks(self) -> dict[int, bytes]:
        """By slot. They need the tokens of all earlier steps, and any thread may compute them."""
        drafts = self.step.drafts
        return {
            each.slot: each.guide.mask_after(each.tokens, drafts[row] if row < len(drafts) else ())
            for row, each in self._guided
            if each.guide and not each.has_ended
        }

    def updates(self, result: StepResult) -> Iterator[tuple[Sequence, SequenceUpdate]]:
        """The caller ends a sequence as soon as it gets an update with a finish reason."""
        for sequence, scores in zip(self._scored, result.prompt_scores, strict=True):
            if scores is not None:
                sequence.prompt_scores += scores
            elif not sequence.has_ended:
                yield sequence, sequence.fail()

        row, tokens, score_of = 0, result.tokens, result.scores.get
        for sequence, drafts, accepted in zip(self._sampled, self.step.drafts, result.accepted, strict=False):
            if not sequence.has_ended:
                update = sequence.advance(tokens[row], score_of(row))
                for later in range(row + 1, row + 1 + accepted):
                    if not update.finish_reason:
                        update.absorb(sequence.advance(tokens[later], score_of(later)))
                        sequence.length += 1
                if drafts:
                    self._cache.accept_drafts(sequence, len(drafts), max(0, len(update.tokens) - 1))
                yield sequence, update
            row += 1 + accepted
        for at, sequence in enumerate(self._sampled[len(self.step.drafts) :], row):
            if not sequence.has_ended:
                yield sequence, sequence.advance(tokens[at], score_of(at))

        for index, sequence in enumerate(self._ending):
            if not sequence.has_ended:
                encodings = result.encodings
                yield (
                    sequence,
                    sequence.end_with(encodings[index]) if encodings else sequence.end_without_tokens(),
                )
