"""Which of a model's tokens the mocker writes."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint import Settings

# Byte-level and SentencePiece vocabularies each have their own sign for a space.
_WORD = re.compile(r"[Ġ▁ ][a-z]{3,}")
_LETTERS = re.compile(r"[A-Za-z0-9]+")
_VISIBLE = re.compile(r"[Ġ▁ ]?[!-~]+")
_CLOSING_MARKS = ('"', "}", "]", ",")
_CLOSING_TAG = re.compile(r"</\w+>|\[/\w+\]")
_GGUF_NORMAL_TOKEN = 1

LIKELY_WORDS = 20


class Lexicon(NamedTuple):
    words: list[int]
    """Never empty."""
    closers: list[int]
    """They end a JSON value or a tagged span."""
    is_visible: NDArray[np.bool_]
    """For each id of the model, whether it is printable ASCII and no special token."""


def read_lexicon(origin: Path | Settings, vocab_size: int, end_ids: Collection[int]) -> Lexicon:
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
    return Lexicon(words, closers, is_visible)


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
