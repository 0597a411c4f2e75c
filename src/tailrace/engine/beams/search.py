"""Which continuations go on, which are finished, and when to stop, by the rules of transformers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tailrace.backends.interface import TokenScore
from tailrace.engine.messages import SequenceRequest


class Hypothesis(NamedTuple):
    tokens: tuple[int, ...] = ()
    logprob: float = 0.0
    scores: tuple[TokenScore, ...] = ()
    """Empty unless the request asks."""


class Search:
    def __init__(self, request: SequenceRequest) -> None:
        assert request.beams is not None
        self._beams, self._sampling, self._max_tokens = request.beams, request.sampling, request.max_tokens
        self._banned = {token for token, bias in self._sampling.logit_bias.items() if bias == -math.inf}
        self.alternatives = max(
            self._beams.width + len(self._sampling.stop_token_ids | self._banned),
            self._sampling.logprobs or 0,
        )
        """So many of a beam's likeliest tokens hold all that could be chosen."""
        self.running = [Hypothesis()]
        """Empty once the search is over."""
        self.finished: list[Hypothesis] = []
        """The best first."""

    def advance(self, scores: Sequence[TokenScore]) -> list[int]:
        """From what may follow each of `running`. Returns the index that each new one's parent had."""
        width, stops, parents = self._beams.width, self._sampling.stop_token_ids, self.running
        length = len(parents[0].tokens) + 1
        candidates = sorted(
            (-(parent.logprob + logprob), index, place, token)
            for index, (parent, score) in enumerate(zip(parents, scores, strict=True))
            for place, (token, logprob) in enumerate(zip(score.top_ids, score.top_logprobs, strict=True))
            if token not in self._banned and (length > self._sampling.min_tokens or token not in stops)
        )
        self.running, origins = [], list[int]()
        for rank, (_, index, place, token) in enumerate(candidates):
            if token in stops or length == self._max_tokens:
                if rank < width:
                    self.finished.append(self._extended(parents[index], scores[index], place))
            elif len(origins) < width:
                self.running.append(self._extended(parents[index], scores[index], place))
                origins.append(index)
        self.finished.sort(key=lambda each: -self._merit(each.logprob, len(each.tokens)))
        del self.finished[width:]
        if self.running and len(self.finished) == width and not self._may_improve(length):
            self.running, origins = [], []
        return origins

    def _extended(self, parent: Hypothesis, score: TokenScore, place: int) -> Hypothesis:
        logprob, scores = score.top_logprobs[place], parent.scores
        if (shown := self._sampling.logprobs) is not None:
            rank = score.top_logprobs.index(logprob) + 1
            scores += (TokenScore.of(logprob, rank, score.top_ids[:shown], score.top_logprobs[:shown]),)
        return Hypothesis((*parent.tokens, score.top_ids[place]), parent.logprob + logprob, scores)

    def _merit(self, logprob: float, length: int) -> float:
        return float(logprob / length**self._beams.length_penalty)

    def _may_improve(self, length: int) -> bool:
        if self._beams.early_stopping is True:
            return False
        if self._beams.early_stopping == "never" and self._beams.length_penalty > 0:
            length = self._max_tokens
        worst = self.finished[-1]
        return self._merit(self.running[0].logprob, length) > self._merit(worst.logprob, len(worst.tokens))
