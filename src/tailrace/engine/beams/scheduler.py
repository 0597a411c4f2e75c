"""Runs each round of a search as sequences that want one token, and hands their blocks down.

A beam shares its parent's full blocks, and gets a copy of the last. What is kept for it is given up before
anything is preempted. It then starts from the prefix cache like any prompt, as it always does on a backend
that cannot copy blocks. So a search needs no more slots or blocks than one sequence.
"""

import itertools
from array import array
from dataclasses import dataclass, field

from msgspec.structs import replace

from tailrace.backends.interface import BackendInfo, Sampling, Step, StepResult, TokenScore
from tailrace.config import LlmArgs
from tailrace.engine.beams.search import Search
from tailrace.engine.messages import SequenceRequest, SequenceUpdate
from tailrace.engine.scheduler import Scheduler, Start
from tailrace.engine.sequence import Sequence

# A search leaves slots free at the end of a round. If it took them back in every round, the sequences that
# had started in them would be preempted at every token.
ROUNDS_BETWEEN_PREEMPTIONS = 16


@dataclass(eq=False)
class Bequest:
    """References to the blocks of a beam that has run."""

    blocks: list[int]
    recent: dict[int, int]
    computed: int
    heirs: int = 0


@dataclass(eq=False)
class Beam:
    owner: "OpenSearch"
    sequence: Sequence
    bequest: Bequest | None = None
    """Its parent's while it waits, and its own once it has run."""
    slot: int | None = None
    """Kept while its step is in flight, or a newcomer would take its children's place."""
    score: TokenScore | None = None


@dataclass(eq=False)
class OpenSearch:
    request: SequenceRequest
    search: Search
    beams: list[Beam] = field(default_factory=list)
    cached_tokens: int | None = None
    prompt_scores: list[TokenScore] | None = None


class BeamScheduler(Scheduler):
    def __init__(self, info: BackendInfo, args: LlmArgs) -> None:
        super().__init__(info, args)
        self._copies_blocks = info.copies_blocks
        self._searches: dict[int, OpenSearch] = {}
        self._beams: dict[int, Beam] = {}  # by their sequences' ids, which no request's can be
        self._beam_ids = itertools.count(-1, -1)

    def add(self, request: SequenceRequest) -> None:
        if request.beams is None:
            return super().add(request)
        owner = self._searches[request.id] = OpenSearch(request, Search(request))
        self._start_beam(owner, (), None)

    def abort(self, sequence_id: int) -> None:
        if owner := self._searches.pop(sequence_id, None):
            self._end_round(owner.beams)
        super().abort(sequence_id)

    def schedule(self) -> Step:
        step = super().schedule()
        if not step.slots and not self._flights and self._give_up_bequests():
            step = super().schedule()
        return step

    def complete(self, result: StepResult, seconds: float) -> list[SequenceUpdate]:
        updates = super().complete(result, seconds)
        if not self._beams:
            return updates
        told = [update for update in updates if update.id >= 0]
        for update in updates:
            if (beam := self._beams.get(update.id)) is not None:
                told += self._hear(beam, update)
        return told

    def _hear(self, beam: Beam, update: SequenceUpdate) -> list[SequenceUpdate]:
        owner = beam.owner
        if update.error is not None:
            self.abort(owner.request.id)
            return [replace(update, id=owner.request.id)]
        self._free_slot(beam)
        assert update.scores is not None
        beam.score = update.scores[0]
        if owner.cached_tokens is None:
            owner.cached_tokens, owner.prompt_scores = update.cached_tokens, update.prompt_scores
        scores = [each.score for each in owner.beams if each.score is not None]
        if len(scores) < len(owner.beams):
            return []
        parents, owner.beams = owner.beams, []
        origins = owner.search.advance(scores)
        for origin, hypothesis in zip(origins, owner.search.running, strict=True):
            self._start_beam(owner, hypothesis.tokens, parents[origin])
        self._end_round(parents)
        return [] if origins else self._results(self._searches.pop(owner.request.id))

    def _results(self, owner: OpenSearch) -> list[SequenceUpdate]:
        request = owner.request
        assert request.beams is not None
        return [
            SequenceUpdate(
                id,
                list(best.tokens),
                None if request.sampling.logprobs is None else list(best.scores),
                "stop" if best.tokens[-1] in request.sampling.stop_token_ids else "length",
                owner.cached_tokens,
                owner.prompt_scores,
            )
            for id, best in zip(request.beams.ids, owner.search.finished, strict=False)
        ]

    def _start_beam(self, owner: OpenSearch, tokens: tuple[int, ...], parent: Beam | None) -> None:
        request = owner.request
        sampling = Sampling(
            logprobs=owner.search.alternatives,
            prompt_logprobs=None if parent else request.sampling.prompt_logprobs,
        )
        prompt = array("i", request.prompt) + array("i", tokens) if tokens else request.prompt
        id = next(self._beam_ids)
        request = replace(request, id=id, prompt=prompt, max_tokens=1, sampling=sampling, beams=None)
        beam = self._beams[id] = Beam(owner, Sequence(request))
        self._enqueue(beam.sequence, parent.sequence if parent else None)
        owner.beams.append(beam)
        if parent is not None:
            beam.sequence.may_preempt = len(tokens) % ROUNDS_BETWEEN_PREEMPTIONS == 1
            beam.sequence.take_keys(parent.sequence, self._block_size)
            self._inherit(beam, parent.bequest)

    def _end_round(self, beams: list[Beam]) -> None:
        for beam in beams:
            del self._beams[beam.sequence.id]
            self._end(beam.sequence)
            self._free_slot(beam)
            self._inherit(beam, None)

    def _free_slot(self, beam: Beam) -> None:
        if beam.slot is not None:
            self._free_slots.append(beam.slot)
            self._queue.charge(beam.sequence.group, slots=-1)
            beam.slot = None

    def _inherit(self, beam: Beam, bequest: Bequest | None) -> None:
        earlier, beam.bequest = beam.bequest, bequest
        if bequest is not None:
            bequest.heirs += 1
        if earlier is not None:
            earlier.heirs -= 1
            if not earlier.heirs:
                self._pool.release(earlier.blocks)
                if self._recent:
                    self._recent.pool.release(list(earlier.recent.values()))

    def _give_up_bequests(self) -> bool:
        heirs = [beam for beam in self._beams.values() if beam.bequest]
        for beam in heirs:
            self._inherit(beam, None)
        return bool(heirs)

    def _seated(self) -> list[Sequence]:
        return super()._seated() + [beam.sequence for beam in self._beams.values() if beam.slot is not None]

    def _make_way(self) -> None:
        if not self._give_up_bequests():
            super()._make_way()

    def _may_get_room(self, sequence: Sequence) -> bool:
        return super()._may_get_room(sequence) or len(self._searches) > 1

    def _make_way_for(self, sequence: Sequence, blocks: int, lacks_blocks: bool) -> bool:
        """A group with nothing running may take the blocks kept for all but the oldest search of another."""
        if lacks_blocks and not sequence.group.slots:
            for beam in reversed(self._beams.values()):
                group = beam.sequence.group
                is_spare = group.waiting and group.waiting[0].arrival < beam.sequence.arrival
                if beam.bequest and is_spare and group is not sequence.group:
                    self._inherit(beam, None)
                    return True
        return super()._make_way_for(sequence, blocks, lacks_blocks)

    def _find_start(self, sequence: Sequence) -> Start:
        beam = self._beams.get(sequence.id)
        if beam is None or (bequest := beam.bequest) is None:
            return super()._find_start(sequence)
        return self._start_after(bequest)

    def _admit(self, sequence: Sequence, most_tokens: float) -> bool:
        may_take_more = super()._admit(sequence, most_tokens)
        beam = self._beams.get(sequence.id)
        if beam and (bequest := beam.bequest) and sequence.blocks:
            self._copy_unfilled_block(bequest, sequence)
            self._inherit(beam, None)
        return may_take_more

    def _retire(self, sequence: Sequence) -> None:
        beam = self._beams.get(sequence.id)
        if beam is None or sequence.computed < sequence.last_computed:
            return super()._retire(sequence)
        if self._copies_blocks:
            self._pool.acquire(sequence.blocks)
            if self._recent:
                self._recent.release_passed(sequence)
                self._recent.pool.acquire(sequence.recent.values())
            self._inherit(beam, Bequest(sequence.blocks, sequence.recent, sequence.computed))
        super()._retire(sequence)
        beam.slot = self._free_slots.pop()
        self._queue.charge(sequence.group, slots=1)
