"""Tokens and logprobs from logits, through the C++ sampler."""

import numpy as np

from tailrace.backends.interface import NewSequence, TokenScore
from tailrace.backends.slots import NO_SCORES, Alternatives, scores_by_row
from tailrace.ops.cpu import CpuDevice, _native
from tailrace.ops.interface import Floats, Integers


class Sampler:
    def __init__(self, device: CpuDevice, history: Integers, vocab_size: int) -> None:
        """`history` is [slot, position]. Each sampled token is written to it."""
        self._native = _native.Sampler(device.native, len(history), vocab_size)
        self._history = history
        self._vocab_size = vocab_size
        self._alternatives = Alternatives(len(history), vocab_size)

    def admit(self, admission: NewSequence) -> None:
        sampling = admission.sampling
        logprobs, prompt_logprobs = self._alternatives.admit(admission)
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

    def restrict(self, slot: int, mask: bytes, first_position: int = 0) -> None:
        """Sets a grammar mask until the next call or admission. With drafts, each position has its own."""
        self._native.restrict(slot, np.frombuffer(mask, np.int32), first_position)

    def sample(
        self, logits: Floats, slots: Integers, positions: Integers
    ) -> tuple[list[int], dict[int, TokenScore]]:
        """Each row's token, sampled or from its prompt, and the logprobs of the rows that ask for them."""
        alternatives = self._alternatives.of(slots, positions)
        rows, most = len(slots), int(alternatives.max())
        tokens = np.empty(rows, np.int32)
        ranks = np.empty(rows, np.int32)
        logprobs = np.empty(rows, np.float32)
        top_ids = np.empty((rows, max(most, 1)), np.int32)
        top_logprobs = np.empty(top_ids.shape, np.float32)
        self._native.run(
            logits, slots, positions, self._history, tokens, logprobs, ranks, top_ids, top_logprobs
        )
        if most == NO_SCORES:
            return tokens.tolist(), {}
        return tokens.tolist(), scores_by_row(alternatives, tokens, logprobs, ranks, top_ids, top_logprobs)
