"""The mocker's tokens and logprobs, from a synthetic distribution.

At each position a hash of the prompt and the position picks a run of words, each half as likely as the
one before it. Nothing depends on the batch, so neither do the tokens.
"""

import math
import re
import zlib
from array import array
from bisect import bisect
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate, filterfalse, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace.backends.interface import NO_TOKEN, NewSequence, Sampling, TokenScore
from tailrace.checkpoint import Settings

# Byte-level and SentencePiece vocabularies each have their own sign for a space.
_WORD = re.compile(r"[Ġ▁ ][a-z]{3,}")
_LETTERS = re.compile(r"[A-Za-z0-9]+")
_VISIBLE = re.compile(r"[Ġ▁ ]?[!-~]+")
_CLOSING_MARKS = ('"', "}", "]", ",")
_CLOSING_TAG = re.compile(r"</\w+>|\[/\w+\]")
_GGUF_NORMAL_TOKEN = 1

LIKELY_WORDS = 20


class MockVocabulary(NamedTuple):
    words: list[int]
    """The ids of ordinary words. There is always at least one."""
    closers: list[int]
    """The ids of tokens that close a JSON value or a tag."""
    is_visible: NDArray[np.bool_]
    """For each id of the model, whether it is printable ASCII and no special token."""


def read_vocabulary(origin: Path | Settings, vocab_size: int, end_ids: Collection[int]) -> MockVocabulary:
    """With no tokenizer in `origin`, every id but `end_ids` counts as a word."""
    spellings, added = _read_folder(origin) if isinstance(origin, Path) else _read_gguf(origin)
    spellings = {token: text for token, text in sorted(spellings.items()) if 0 <= token < vocab_size}
    reserved = {*added, *end_ids}
    visible = [
        token for token, text in spellings.items() if token not in reserved and _VISIBLE.fullmatch(text)
    ]
    words = [token for token in visible if _WORD.fullmatch(spellings[token])]
    if len(words) < LIKELY_WORDS:
        words += [token for token in visible if _LETTERS.fullmatch(spellings[token])]
    words = words or [token for token in range(vocab_size) if token not in reserved] or [0]

    closers = [token for mark in _CLOSING_MARKS for token in visible if spellings[token] == mark]
    closers += [token for token in sorted(added) if _CLOSING_TAG.fullmatch(spellings.get(token, ""))]
    is_visible = np.zeros(vocab_size, np.bool_)
    is_visible[visible] = True
    return MockVocabulary(words, closers, is_visible)


def _read_folder(folder: Path) -> tuple[dict[int, str], set[int]]:
    """Each token's spelling, and which ones were added to the vocabulary."""
    file = Settings.read_if_present(folder / "tokenizer.json")
    vocab = file.value("model", dict[str, Any], {}).get("vocab")
    vocab = vocab or Settings.read_if_present(folder / "vocab.json")
    if isinstance(vocab, list):  # Unigram's pairs of a spelling and a score.
        vocab = {text: token for token, (text, _) in enumerate(vocab)}
    added = {each["id"]: each["content"] for each in file.value("added_tokens", list[dict[str, Any]], [])}
    return {token: text for text, token in vocab.items()} | added, set(added)


def _read_gguf(metadata: Settings) -> tuple[dict[int, str], set[int]]:
    kinds = metadata.get("tokenizer.ggml.token_type", ())
    added = {token for token, kind in enumerate(kinds) if kind != _GGUF_NORMAL_TOKEN}
    return dict(enumerate(metadata.get("tokenizer.ggml.tokens", ()))), added


# In float32, as a real backend's are.
_LOGPROBS = array("f", [-math.log(2) * rank for rank in range(1, LIKELY_WORDS + 1)]).tolist()
_WORD_BITS = 2**64 - 1


class TokenGenerator:
    def __init__(self, vocabulary: MockVocabulary, admission: NewSequence) -> None:
        self.sampling = sampling = admission.sampling
        self._vocabulary = vocabulary
        self._words = vocabulary.words
        self._prompt = array("I", admission.tokens[: admission.prompt_length])
        self._prompt_key = zlib.crc32(self._prompt)
        self._draw_key = _mix(_mix(self._prompt_key, sampling.seed), sampling.choice)

        self._vocab_size = len(vocabulary.is_visible)
        self._likely_count = count = min(LIKELY_WORDS, len(vocabulary.words))
        # The remaining probability is divided evenly among the other tokens.
        unlikely = _LOGPROBS[count - 1] - math.log(max(self._vocab_size - count, 1))
        (self._unlikely_logprob,) = array("f", [unlikely])
        self._odds = _cumulative_odds(_LOGPROBS[:count], sampling)

        penalties = sampling.repetition_penalty - 1, sampling.presence_penalty, sampling.frequency_penalty
        self._is_adjusted = bool(any(penalties) or sampling.logit_bias or sampling.min_tokens)
        self._in_prompt = frozenset(self._prompt if self._is_adjusted else ())
        self._written = Counter(admission.tokens[admission.prompt_length :])

    def write(self, position: int, mask: bytes | None) -> int:
        if mask is None and not self._is_adjusted:
            rank = self._draw(self._odds, position) if self.sampling.temperature else 0
            return self._words[(_mix(self._prompt_key, position) + rank) % len(self._words)]
        logits = self._adjusted_logits(position, mask)
        if not logits:
            return NO_TOKEN
        ranked = sorted(logits, key=logits.__getitem__, reverse=True)
        odds = _cumulative_odds([logits[token] for token in ranked], self.sampling)
        token = ranked[self._draw(odds, position)]
        self._written[token] += 1
        return token

    def score(self, position: int, token: int, alternatives: int) -> TokenScore:
        likely = self._likely(position)
        others = filterfalse(likely.__contains__, range(self._vocab_size))
        top_ids = [*likely[:alternatives], *islice(others, max(alternatives - len(likely), 0))]
        top_logprobs = [self._logprob(rank) for rank in range(len(top_ids))]
        rank = likely.index(token) if token in likely else len(likely)
        return TokenScore.of(self._logprob(rank), rank + 1, top_ids, top_logprobs)

    def prompt_scores(self, first: int, end: int) -> list[TokenScore]:
        alternatives = self.sampling.prompt_logprobs or 0
        return [self.score(position, self._prompt[position], alternatives) for position in range(first, end)]

    def _logprob(self, rank: int) -> float:
        return _LOGPROBS[rank] if rank < self._likely_count else self._unlikely_logprob

    def _likely(self, position: int) -> list[int]:
        first, words = _mix(self._prompt_key, position), self._words
        return [words[(first + rank) % len(words)] for rank in range(self._likely_count)]

    def _draw(self, cumulative_odds: list[float], position: int) -> int:
        share = (_mix(self._draw_key, position) >> 11) / 2**53
        return bisect(cumulative_odds, share * cumulative_odds[-1], hi=len(cumulative_odds) - 1)

    def _adjusted_logits(self, position: int, mask: bytes | None) -> dict[int, float]:
        """Returns the logits of the candidate tokens, after the mask, bias and penalties."""
        sampling = self.sampling
        is_too_short = position - len(self._prompt) < sampling.min_tokens
        banned = sampling.stop_token_ids if is_too_short else frozenset()
        if mask is not None and int.from_bytes(mask).bit_count() >= self._vocab_size:
            mask = None  # As on a real backend, a mask that allows every token changes nothing.
        candidates = self._likely(position) if mask is None else self._likely_in_grammar(position, mask)
        logits = dict(zip(candidates, _LOGPROBS, strict=False))
        for token, bias in sampling.logit_bias.items():
            if token in logits or (bias > 0 and (mask is None or _allows(mask, token))):
                logits[token] = logits.get(token, self._unlikely_logprob) + bias
        for token, logit in logits.items():
            times = self._written[token]
            if times or token in self._in_prompt:
                logit *= sampling.repetition_penalty if logit < 0 else 1 / sampling.repetition_penalty
            logits[token] = (
                logit - times * sampling.frequency_penalty - bool(times) * sampling.presence_penalty
            )
        banned |= {token for token, bias in sampling.logit_bias.items() if bias == -math.inf}
        logits = {token: logit for token, logit in logits.items() if token not in banned}
        if not logits and mask is None:
            return dict.fromkeys(islice(filterfalse(banned.__contains__, range(self._vocab_size)), 1), 0.0)
        return logits

    def _likely_in_grammar(self, position: int, mask: bytes) -> list[int]:
        """Returns candidates that the grammar allows. Half the time closers come first, so that JSON ends."""
        chance, closers = _mix(self._prompt_key, position), self._vocabulary.closers
        is_wordy = chance & 1 or position == len(self._prompt)
        # Rotate the closers, or one that is plain text inside a string could always beat the closing quote.
        turn = (chance >> 2) % len(closers) if closers and chance & 2 else 0
        preferred = [
            *(self._likely(position) if is_wordy else ()),
            *sorted(self.sampling.stop_token_ids),
            *closers[turn:],
            *closers[:turn],
        ]
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=self._vocab_size, bitorder="little")
        allowed = np.flatnonzero(bits.view(np.bool_) & self._vocabulary.is_visible)
        allowed = allowed if len(allowed) else np.flatnonzero(bits)
        count = min(len(allowed), LIKELY_WORDS)
        others = [int(allowed[((chance >> 16) + rank) % len(allowed)]) for rank in range(count)]
        return list(dict.fromkeys([token for token in preferred if _allows(mask, token)] + others))


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _cumulative_odds(falling_logits: Sequence[float], sampling: Sampling) -> list[float]:
    """Returns the cumulative weights of the tokens that top-k, top-p and min-p keep."""
    if not sampling.temperature:
        return [1.0]
    best, kept = falling_logits[0], falling_logits[: sampling.top_k or None]
    odds = [math.exp((logit - best) / sampling.temperature) if logit < best else 1.0 for logit in kept]
    sums = list(accumulate(odds))
    within_top_p = 1 + sum(each < sampling.top_p * sums[-1] for each in sums)
    return sums[: min(within_top_p, sum(each >= sampling.min_p for each in odds))]


def _mix(key: int, number: int) -> int:
    """Returns a 64-bit hash that is the same on every machine and version of Python."""
    mixed = (key + number * 0x9E3779B97F4A7C15) & _WORD_BITS
    mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _WORD_BITS
    return mixed ^ mixed >> 32
