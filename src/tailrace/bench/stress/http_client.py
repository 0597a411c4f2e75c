"""Seeded requests that need no tokenizer, and the calls of a stress run over HTTP."""

import asyncio
import base64
import random
import struct
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from io import BytesIO
from typing import Any, NamedTuple

import aiohttp
import msgspec

from tailrace.bench.datasets import normal_lengths
from tailrace.bench.errors import RefusedError, RequestFailedError
from tailrace.bench.load import Reply
from tailrace.bench.options import Mix
from tailrace.bench.stress.deployment import Deployment
from tailrace.bench.targets.server import EventStream, failures_named, open_session, refusal_in

# After a space, each is one token of most vocabularies.
_WORDS = """the of and to in is that for it as was with be by on not he this are or his from at which but
have an they you were their one all we can her has there been if more when will would who so no water
river stone light house time year day world life hand part child eye place work week case point""".split()  # noqa: SIM905
# Ordinary tokens, even of a very small vocabulary.
IDS = range(100, 200)
_LATEST_EARLY_EXIT_SECONDS = 0.1

_LONGEST_REPLY = 2**26


class Request(NamedTuple):
    protocol: str
    text: str
    ids: list[int]
    """As many as the text has words, for a protocol that takes no text."""
    max_tokens: int
    seed: int
    regex: str | None = None
    """Every prefix of a match also matches, so the output may end anywhere."""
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
            # Hundreds of grammars, so that some are compiled and some come from the cache.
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


class HttpClient:
    """Must be created on the running event loop."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self._session = open_session(deployment.api_key, aiohttp.ClientTimeout())

    async def close(self) -> None:
        await self._session.close()

    async def fetch(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """A GET, or a POST of `body`."""
        data = bytearray()
        async with self._call(path, None if body is None else msgspec.json.encode(body)) as response:
            async for piece in response.content.iter_any():
                data += piece
                if len(data) > _LONGEST_REPLY:
                    raise RequestFailedError(f"The reply is over {_LONGEST_REPLY} bytes.")
        return bytes(data)

    async def discard(self, path: str, body: bytes) -> None:
        """Reads a reply of any size to its end."""
        async with self._call(path, body) as response:
            async for _ in response.content.iter_any():
                pass

    async def leave_unread(self, path: str, body: bytes) -> None:
        """Keeps the connection open until it is cancelled."""
        async with self._call(path, body):
            await asyncio.Future()

    async def generate(self, request: Request, on_piece: Callable[[], None]) -> Reply:
        body: dict[str, Any] = {"model": self.deployment.model, "max_tokens": request.max_tokens}
        body |= {"seed": request.seed, "stream": True, "stream_options": {"include_usage": True}}
        body |= {"guided_regex": request.regex} if request.regex else {"ignore_eos": True}
        if request.image is None:
            path, body["prompt"] = "/v1/completions", request.text
        else:
            url = "data:image/png;base64," + base64.b64encode(request.image).decode()
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": request.text}]
            path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": parts}]
        events = EventStream()
        async with self._call(path, msgspec.json.encode(body)) as response:
            async for piece in response.content.iter_any():
                events.feed(piece, time.perf_counter())
                on_piece()
        return events.reply()

    @asynccontextmanager
    async def _call(self, path: str, body: bytes | None) -> AsyncIterator[aiohttp.ClientResponse]:
        # aiohttp writes a file object in pieces, where a large bytes object would hold up the event loop.
        method, data = (
            ("GET", None) if body is None else ("POST", body if len(body) < 2**20 else BytesIO(body))
        )
        url = self.deployment.root + path
        with failures_named():
            async with self._session.request(method, url, data=data, allow_redirects=False) as response:
                if response.status == 429:
                    raise RefusedError(response.headers.get("retry-after"))
                if response.status != 200:
                    raise await refusal_in(response)
                yield response
