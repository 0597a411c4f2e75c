"""Which tokens are special: they have text, but decoding skips them. Grammars and parsers must agree."""

from collections.abc import Iterable

from tailrace.text.tokenizer import Tokenizer


def special_among(tokenizer: Tokenizer, tokens: Iterable[int]) -> list[int]:
    shown = tokenizer.pieces(skip_special_tokens=True)
    return [token for token in tokens if not shown[token] and tokenizer.token_bytes(token)]


def special_markers(tokenizer: Tokenizer, markers: Iterable[str]) -> dict[str, int]:
    """The id of each marker that is a special token."""
    return {
        marker: token
        for marker in markers
        for token in special_among(tokenizer, tokenizer.encode(marker, add_special_tokens=False))
        if tokenizer.token_bytes(token) == marker.encode()
    }
