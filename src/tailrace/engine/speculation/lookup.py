"""Guesses that a text goes on as it did when it last ended the same way."""

import sys

from tailrace.config import NGramDecodingConfig
from tailrace.engine.speculation.drafts import Rate, Wish


class Lookup:
    priors = (0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.85, 0.85, 0.9, 0.93)
    """A guess's kind is the number of tokens that match before it, less one."""

    def __init__(self, config: NGramDecodingConfig) -> None:
        self._longest = config.max_matching_ngram_size
        self._find = str.find if config.is_use_oldest else str.rfind
        # A character for each token, which makes a search one call and needs no index.
        self._texts: dict[int, str] = {}

    def draft(self, wishes: list[Wish], rate: Rate) -> None:
        for sequence, drafts, most in wishes:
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
