"""Guesses with the checkpoint's own prediction layer, whose KV lies in the sequence's blocks."""

import time

from tailrace.backends.interface import NO_TOKEN, BackendInfo, Predictor
from tailrace.engine.speculation.drafts import Rate, Wish, is_worth_a_round


class OwnLayer:
    priors = (0.8, 0.6, 0.5)
    """A guess's kind is the number of guesses before it."""

    def __init__(self, predictor: Predictor, info: BackendInfo) -> None:
        self._predictor, self._block_size = predictor, info.block_size
        # A further guess would move the layer's states past tokens that may not stand.
        self._goes_on = info.recent is None
        self._round_seconds = 0.0

    def draft(self, wishes: list[Wish], rate: Rate) -> None:
        # A slot still has its last mask.
        began, going, depth = time.perf_counter(), [wish for wish in wishes if not wish[0].guide], 0
        while going and is_worth_a_round(wishes, going, rate, began, self._round_seconds):
            start = time.perf_counter()
            slots = [sequence.slot for sequence, _, _ in going]
            positions = [len(sequence.tokens) - 2 + depth for sequence, _, _ in going]
            tokens = self._predictor.guess(slots, positions, depth == 0)
            self._round_seconds += (time.perf_counter() - start - self._round_seconds) / 4
            guessed = [each for each in zip(going, tokens, positions, strict=True) if each[1] != NO_TOKEN]
            for (_, drafts, _), token, _ in guessed:
                drafts.add(token, min(depth, len(self.priors) - 1))
            depth += 1
            # The backend has not been told of the next block yet.
            going = [
                wish
                for wish, _, position in guessed
                if self._goes_on and depth < wish[2] and (position + 1) % self._block_size
            ]

    def forget(self, sequence_id: int) -> None:
        pass
