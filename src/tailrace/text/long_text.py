"""Tokenizes a text that may be far beyond the context, in bounded memory.

The tokenizer takes hundreds of bytes for each token, so a few megabytes of text can fill a container.
"""

from itertools import pairwise

from tailrace.text.tokenizer import Tokenizer

_PIECE_CHARACTERS = 2**14
_BYTES_ALWAYS_TAKEN_WHOLE = 2**16
# More than ordinary text has, so that a prompt that fits is seldom tokenized twice.
_BYTES_PER_TOKEN = 8


def encode_end(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, limit: int, has_marks: bool = False
) -> tuple[int, list[int]]:
    """How many tokens were left off the front, and the rest: all of them, or more than `limit`.

    Those left off are counted in pieces, so their number may be out by a few.
    """
    encode = tokenizer.encode_marked if has_marks else tokenizer.encode
    if len(text.encode()) > max(_BYTES_ALWAYS_TAKEN_WHOLE, _BYTES_PER_TOKEN * limit):
        cuts = _cuts(text)
        counts = [len(encode(text[start:end], False)) for start, end in pairwise(cuts)]
        # Twice the limit, so that the tokens near the cut, which it may change, are never used.
        kept = 0
        while counts and kept <= 2 * limit:
            kept += counts.pop()
        if counts and len(ids := encode(text[cuts[len(counts)] :], add_special_tokens)) > limit:
            return sum(counts), ids
    return 0, encode(text, add_special_tokens)


def _cuts(text: str) -> list[int]:
    """Before a space where there is one, since most tokenizers split there anyway."""
    cuts = [0]
    while (end := cuts[-1] + _PIECE_CHARACTERS) < len(text):
        space = text.rfind(" ", end - _PIECE_CHARACTERS // 2, end)
        cuts.append(end if space < 0 else space)
    return [*cuts, len(text)]
