"""Seeded requests that need no tokenizer."""

import random
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from tailrace.bench.datasets.synthetic import normal_lengths
from tailrace.bench.stress.options import Mix

# After a space, each is one token of most vocabularies.
_WORDS = """the of and to in is that for it as was with be by on not he this are or his from at which but
have an they you were their one all we can her has there been if more when will would who so no water
river stone light house time year day world life hand part child eye place work week case point""".split()  # noqa: SIM905
# Ordinary tokens, even of a very small vocabulary.
IDS = range(100, 200)
_LATEST_EARLY_EXIT_SECONDS = 0.1


class Request(NamedTuple):
    protocol: str
    text: str
    ids: list[int]
    """As many as the text has words, for a protocol that takes no text."""
    max_tokens: int
    seed: int
    regex: str | None = None
    """Every start of a match is a match, so the output may end anywhere."""
    image: bytes | None = None
    leaves_after_seconds: float | None = None
    leaves_after_pieces: int | None = None


def words(draws: random.Random, count: int) -> str:
    return " ".join(draws.choices(_WORDS, k=count))


def requests_of(mix: Mix, round_name: str) -> Iterator[Request]:
    """Endless. Rounds have no prompt in common."""
    draws = random.Random(f"{mix.seed} {round_name}")
    inputs = normal_lengths(mix.input_mean, mix.input_stdev)
    outputs = normal_lengths(mix.output_mean, mix.output_stdev)
    while True:
        length, new_tokens = inputs(draws), outputs(draws)
        prompt = words(draws, length), draws.choices(IDS, k=length)
        request = Request(draws.choice(mix.protocols), *prompt, new_tokens, draws.getrandbits(31))
        if draws.random() < mix.grammar_rate:
            # Hundreds of grammars, so that some are compiled and some are remembered.
            letters = "".join(sorted(draws.sample("bcdfghlmnprst", 10)))
            request = request._replace(regex=f"[ aeiou{letters}]+")
        if draws.random() < mix.image_rate:
            request = request._replace(protocol="http", image=_png(draws))
        if draws.random() < mix.disconnect_rate:
            if draws.random() < 0.5:
                request = request._replace(leaves_after_seconds=draws.uniform(0, _LATEST_EARLY_EXIT_SECONDS))
            else:
                request = request._replace(leaves_after_pieces=draws.randint(1, 1 + new_tokens // 2))
        yield request


def _png(draws: random.Random) -> bytes:
    """Stripes of random colours."""
    width, height = draws.randint(32, 512), draws.randint(32, 512)
    rows = b"".join(b"\0" + draws.randbytes(3) * width for _ in range(height))
    head = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in ((b"IHDR", head), (b"IDAT", zlib.compress(rows)), (b"IEND", b""))
    )
