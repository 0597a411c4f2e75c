"""The proposers that need no second model."""

import sys
import time

from tailrace.backends.interface import NO_TOKEN, BackendInfo, MtpLayer
from tailrace.backends.speculation.drafts import DraftRequest, Rate, is_worth_a_round
from tailrace.config import NGramDecodingConfig


class NgramProposer:
    """Proposes that a text goes on as it did when it last ended in the same way."""

    priors = (0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.85, 0.85, 0.9, 0.93)
    """A draft token's kind is the number of tokens that match before it, less one."""

    def __init__(self, config: NGramDecodingConfig) -> None:
        self._longest = config.max_matching_ngram_size
        self._find = str.find if config.is_use_oldest else str.rfind
        # A character for each token, which makes a search one call and needs no index.
        self._texts: dict[int, str] = {}

    def propose(self, requests: list[DraftRequest], rate: Rate) -> None:
        for sequence, drafts, most in requests:
            tokens, text = sequence.tokens, self._texts.get(sequence.id, "")
            text = self._texts[sequence.id] = text + "".join(
                chr(each % sys.maxunicode) for each in tokens[len(text) :]
            )
            end, length = self._match(text)
            for ahead in range(most if length else 0):
                # A copy that reaches the end of the text goes round again.
                token = tokens[end + ahead % (len(tokens) - end)]
                drafts.add(token, min(length + ahead, len(self.priors)) - 1)

    def forget(self, sequence_id: int) -> None:
        self._texts.pop(sequence_id, None)

    def _match(self, text: str) -> tuple[int, int]:
        """Where an earlier copy of the longest ending ends, and how far back it matches."""
        end = length = 0
        while (
            length < min(self._longest, len(text))
            and (start := self._find(text, text[-length - 1 :], 0, -1)) >= 0
        ):
            end = start + length + 1
            while (
                length < min(end, max(self._longest, len(self.priors)))
                and text[end - length - 1] == text[-length - 1]
            ):
                length += 1
        return end, length


class MtpProposer:
    """Drafts with the checkpoint's MTP layer, whose KV lies in the sequence's own blocks."""

    priors = (0.8, 0.6, 0.5)
    """A draft token's kind is the number of draft tokens before it."""

    def __init__(self, layer: MtpLayer, info: BackendInfo) -> None:
        self._layer, self._block_size = layer, info.block_size
        # A second draft token would move the layer's states past a token that may be rejected.
        self._goes_on = len(info.cache_groups) == 1
        self._round_seconds = 0.0

    def propose(self, requests: list[DraftRequest], rate: Rate) -> None:
        # A constrained sequence gets none, since its slot still has the mask of the step before.
        began, going, depth = (
            time.perf_counter(),
            [request for request in requests if not request.sequence.guide],
            0,
        )
        while going and is_worth_a_round(requests, going, rate, began, self._round_seconds):
            start = time.perf_counter()
            slots = [sequence.slot for sequence, _, _ in going]
            positions = [len(sequence.tokens) - 2 + depth for sequence, _, _ in going]
            tokens = self._layer.draft(slots, positions, depth == 0)
            self._round_seconds += (time.perf_counter() - start - self._round_seconds) / 4
            drafted = [each for each in zip(going, tokens, positions, strict=True) if each[1] != NO_TOKEN]
            for (_, drafts, _), token, _ in drafted:
                drafts.add(token, min(depth, len(self.priors) - 1))
            depth += 1
            # The backend has not been told of the next block yet.
            going = [
                request
                for request, _, position in drafted
                if self._goes_on and depth < request.most and (position + 1) % self._block_size
            ]

    def forget(self, sequence_id: int) -> None:
        pass
