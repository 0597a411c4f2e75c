"""Tokens and scores from logits, through the C++ sampler."""

import numpy as np

from tailrace.backends.interface import NO_TOKEN, Admission, TokenScore
from tailrace.ops.cpu import CpuDevice, _native
from tailrace.ops.interface import Floats, Integers

NO_SCORES = -1


class Sampler:
    def __init__(self, device: CpuDevice, history: Integers, vocab_size: int) -> None:
        """`history` is [slot, position]. Each drawn token is written to it."""
        self._native = _native.Sampler(device.native, len(history), vocab_size)
        self._history = history
        self._vocab_size = vocab_size
        self._prompt_lengths = np.zeros(len(history), np.int32)
        self._alternatives = np.full((len(history), 2), NO_SCORES, np.int32)  # [slot, is in the prompt]

    def admit(self, admission: Admission) -> None:
        sampling = admission.sampling
        logprobs, prompt_logprobs = (
            NO_SCORES if count is None else min(count, self._vocab_size)
            for count in (sampling.logprobs, sampling.prompt_logprobs)
        )
        self._prompt_lengths[admission.slot] = admission.prompt_length
        self._alternatives[admission.slot] = logprobs, prompt_logprobs
        settings = _native.SamplingSettings(
            temperature=sampling.temperature,
            top_k=min(sampling.top_k, self._vocab_size),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            logit_bias=list(sampling.logit_bias.items()),
            seed=sampling.seed,
            choice=sampling.choice,
            prompt_length=admission.prompt_length,
            min_tokens=min(sampling.min_tokens, self._history.shape[1]),
            stop_tokens=list(sampling.stop_token_ids),
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        self._native.configure(admission.slot, settings)

    def sample(
        self, logits: Floats, slots: Integers, positions: Integers
    ) -> tuple[list[int], dict[int, TokenScore]]:
        """Each row's token, drawn or from its prompt, and by row the scores that were asked for."""
        alternatives = self._alternatives[slots, (positions < self._prompt_lengths[slots]).view(np.uint8)]
        rows, most = len(slots), int(alternatives.max())
        tokens, ranks, logprobs = (
            np.empty(rows, np.int32),
            np.empty(rows, np.int32),
            np.empty(rows, np.float32),
        )
        top_ids = np.empty((rows, max(most, 1)), np.int32)
        top_logprobs = np.empty(top_ids.shape, np.float32)
        self._native.run(
            logits, slots, positions, self._history, tokens, logprobs, ranks, top_ids, top_logprobs
        )

        scores = {}
        if most != NO_SCORES:
            for row in np.flatnonzero((alternatives != NO_SCORES) & (tokens != NO_TOKEN)).tolist():
                top = np.s_[row, : alternatives[row]]
                scores[row] = TokenScore(
                    float(logprobs[row]), int(ranks[row]), top_ids[top].tolist(), top_logprobs[top].tolist()
                )
        return tokens.tolist(), scores
