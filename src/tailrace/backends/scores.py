"""Which rows get log-probabilities, and how those become a step's result."""

import numpy as np

from tailrace.backends.interface import NO_TOKEN, Admission, Step, StepResult, TokenScore
from tailrace.ops.interface import Floats, Integers

NO_SCORES = -1


class Alternatives:
    """How many alternatives each slot wants beside a token's score; NO_SCORES if it wants no score."""

    def __init__(self, slots: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._prompt_lengths = np.zeros(slots, np.int32)
        self._counts = np.full((slots, 2), NO_SCORES, np.int32)  # [slot, is in the prompt]

    def admit(self, admission: Admission) -> tuple[int, int]:
        """For its output, and for its prompt."""
        sampling = admission.sampling
        output, prompt = (
            NO_SCORES if count is None else min(count, self._vocab_size)
            for count in (sampling.logprobs, sampling.prompt_logprobs)
        )
        self._prompt_lengths[admission.slot] = admission.prompt_length
        self._counts[admission.slot] = output, prompt
        return output, prompt

    def of(self, slots: Integers, positions: Integers) -> Integers:
        """For the tokens at those places."""
        return self._counts[slots, (positions < self._prompt_lengths[slots]).view(np.uint8)]


def scores_by_row(
    alternatives: Integers,
    tokens: Integers,
    logprobs: Floats,
    ranks: Integers,
    top_ids: Integers,
    top_logprobs: Floats,
) -> dict[int, TokenScore]:
    scores = {}
    for row in np.flatnonzero((alternatives != NO_SCORES) & (tokens != NO_TOKEN)).tolist():
        top = np.s_[row, : alternatives[row]]
        packed = np.asarray(top_ids[top], np.int32).tobytes() + np.asarray(top_logprobs[top], "f4").tobytes()
        scores[row] = TokenScore(float(logprobs[row]), int(ranks[row]), packed)
    return scores


def result_of(step: Step, tokens: list[int], scores: dict[int, TokenScore]) -> StepResult:
    """From the token and the score of each wanted row."""
    prompt_scores: list[list[TokenScore] | None] = []
    next_row = sampled = step.sampled_rows
    for _, first, end in step.scored:
        rows = range(next_row, next_row + end - first)
        failed = any(tokens[row] == NO_TOKEN for row in rows)
        prompt_scores.append(None if failed else [scores.pop(row) for row in rows])
        next_row = rows.stop
    return StepResult(tokens[:sampled], scores, prompt_scores)
