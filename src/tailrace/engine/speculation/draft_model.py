"""Guesses with a small model, which draws with each sequence's own settings and seed."""

import math
import time
from collections import abc
from dataclasses import dataclass, field

from msgspec.structs import replace

from tailrace.backends.interface import NO_TOKEN, Admission, Backend, BackendInfo, Step
from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.drafts import Rate, Wish, is_worth_a_round

# Reading a long prompt is spread over steps, so that it holds none of them up for long.
CATCH_UP_TOKENS = 256


@dataclass
class Lane:
    """A slot of the small model, with blocks of its own. What it has read outlives its sequence."""

    slot: int
    tokens: list[int] = field(default_factory=list)
    salt: str | None = None
    known: int = 0
    """How many of `tokens` are known to be its sequence's."""


class DraftModel:
    priors = (0.25, 0.35, 0.45, 0.5, 0.6, 0.65, 0.7, 0.8, 0.87, 0.95)
    """A guess's kind is the small model's own probability for it, in tenths."""

    def __init__(self, backend: Backend, target: BackendInfo, lanes: int) -> None:
        info = backend.info
        self._backend, self._shared_ids = backend, min(target.vocab_size, info.vocab_size)
        lanes = min(lanes, info.block_count)
        self._context = min(info.max_seq_len, target.max_seq_len, info.block_count // lanes * info.block_size)
        self._blocks = -(-self._context // info.block_size)
        self._idle = [Lane(slot) for slot in range(lanes)]
        self._lanes: dict[int, Lane] = {}
        self._round_seconds = 0.0

    def draft(self, wishes: list[Wish], rate: Rate) -> None:
        began, context = time.perf_counter(), self._context
        going = [
            (sequence, drafts, min(most, context - len(sequence.tokens) - 1))
            for sequence, drafts, most in wishes
            if len(sequence.tokens) + 1 < context and self._take_lane(sequence)
        ]
        while going and is_worth_a_round(wishes, going, rate, began, self._round_seconds):
            going = self._round(going)

    def forget(self, sequence_id: int) -> None:
        if (lane := self._lanes.pop(sequence_id, None)) is not None:
            self._idle.append(lane)

    def _take_lane(self, sequence: Sequence) -> bool:
        if sequence.id not in self._lanes and self._idle:
            salt = sequence.request.cache_salt
            shared = [_common(lane.tokens, sequence.tokens, 0) * (lane.salt == salt) for lane in self._idle]
            lane = self._lanes[sequence.id] = self._idle.pop(shared.index(max(shared)))
            lane.tokens, lane.salt, lane.known = lane.tokens[: max(shared)], salt, max(shared)
        return sequence.id in self._lanes

    def _round(self, wishes: list[Wish]) -> list[Wish]:
        """One more guess for each. Returns those that can use another."""
        step, sampled, room = Step(), [], CATCH_UP_TOKENS
        for wish in wishes:
            sequence, drafts, _ = wish
            lane, tokens = self._lanes[sequence.id], sequence.tokens.tolist() + drafts.tokens
            start = min(_common(lane.tokens, tokens, lane.known), len(tokens) - 1)
            count = min(len(tokens) - start, max(2, room))
            room -= count
            lane.tokens, lane.known = tokens[: start + count], min(start + count, len(sequence.tokens))
            if start + count == len(tokens):
                step.sampled.append(len(step.slots))
                sampled.append(wish)
            step.admissions.append(self._admission(sequence, lane))
            step.new_blocks.append(
                (lane.slot, 0, list(range(lane.slot * self._blocks, (lane.slot + 1) * self._blocks)))
            )
            step.slots.append(lane.slot)
            step.starts.append(start)
            step.counts.append(count)
        began = time.perf_counter()
        self._backend.submit(step)
        result = self._backend.collect()
        if sum(step.counts) <= 2 * len(wishes):
            self._round_seconds += (time.perf_counter() - began - self._round_seconds) / 4
        going = []
        for index, (token, wish) in enumerate(zip(result.tokens, sampled, strict=True)):
            sequence, drafts, most = wish
            if token != NO_TOKEN and token < self._shared_ids:
                drafts.add(token, min(int(10 * math.exp(result.scores[index].logprob)), 9))
                if len(drafts.tokens) < most and token not in sequence.request.sampling.stop_token_ids:
                    going.append(wish)
        return going

    def _admission(self, sequence: Sequence, lane: Lane) -> Admission:
        """One vocabulary may be padded further than the other."""
        own, size = sequence.request.sampling, self._shared_ids
        sampling = replace(
            own,
            logprobs=0,
            prompt_logprobs=None,
            logit_bias={token: bias for token, bias in own.logit_bias.items() if token < size},
            stop_token_ids=frozenset(token for token in own.stop_token_ids if token < size),
        )
        tokens = lane.tokens if max(lane.tokens) < size else [each % size for each in lane.tokens]
        return Admission(lane.slot, tokens, sequence.prompt_length, sampling)


def _common(a: list[int], b: abc.Sequence[int], known: int) -> int:
    """The length of their common start, which is at least `known`."""
    end = min(len(a), len(b))
    return next((index for index in range(known, end) if a[index] != b[index]), end)
