"""Encodes a reply a piece at a time, so that a large one is never in memory whole."""

from collections.abc import Iterator

import msgspec

PIECE_BYTES = 2**16

# JSON never holds a raw NUL, so this can mark a place in encoded text.
_MARK = b"\0"


def json_pieces(value: object) -> Iterator[bytes]:
    """The JSON of `value`. An iterator within it becomes an array, and is consumed only as needed."""
    arrays: list[Iterator[object]] = []

    def defer(items: Iterator[object]) -> msgspec.Raw:
        arrays.append(items)
        return msgspec.Raw(_MARK)

    head, *tails = msgspec.json.encode(value, enc_hook=defer).split(_MARK)
    yield head
    for items, tail in zip(arrays, tails, strict=True):
        yield b"["
        for position, item in enumerate(items):
            if position:
                yield b","
            yield from json_pieces(item)
        yield b"]" + tail


def next_piece(parts: Iterator[bytes]) -> bytes:
    """Joins parts until there are `PIECE_BYTES`. A shorter piece is the last."""
    taken, size = [], 0
    for part in parts:
        taken.append(part)
        if (size := size + len(part)) >= PIECE_BYTES:
            break
    return b"".join(taken)
