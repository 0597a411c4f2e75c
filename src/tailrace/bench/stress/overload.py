"""Legal requests that cost a server the most memory, all sent at once and for a set time."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from tailrace.bench.errors import RefusedError, RequestFailedError
from tailrace.bench.stress.http_client import IDS, HttpClient
from tailrace.errors import TOO_LARGE

if TYPE_CHECKING:
    from tailrace.bench.stress.grpc_client import GrpcClient

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_LONG_TOKENS = 8000
_ROOM_FOR_THE_REST = 128
_MESSAGE_BYTES, _BODY_BYTES = 28 * 2**20, 15 * 2**20
# Clients start over this share of the time, so that the first kind does not take all the memory at once.
_RAMP = 0.25
_PAUSE_AFTER_ERROR_SECONDS = 1.0

Send = Callable[[], Awaitable[object]]


class Tally(msgspec.Struct):
    """Of one kind of request. Those that are still open when the time is up are not counted."""

    clients: int
    answered: int = 0
    refused: int = 0
    errors: dict[str, int] = msgspec.field(default_factory=Counter)


async def overload(
    http: HttpClient, grpc: "GrpcClient | None", context: int, seconds: float
) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as clients:
            for name, (count, send) in _loads(http, grpc, context).items():
                tallies[name] = tally = Tally(count)
                for number in range(count):
                    clients.create_task(_repeat(send, tally, _RAMP * seconds * number / count))
    return tallies


def _loads(http: HttpClient, grpc: "GrpcClient | None", context: int) -> dict[str, tuple[int, Send]]:
    """The number of clients of each kind, and what each one sends."""
    long = max(1, min(_LONG_TOKENS, context - _ROOM_FOR_THE_REST))
    shared = {"model": http.deployment.model, "ignore_eos": True}

    def post(path: str, **fields: Any) -> Send:
        return partial(http.discard, path, msgspec.json.encode(shared | fields))

    # Each begins differently, so that none comes from the prefix cache.
    beginnings = itertools.cycle(itertools.product(IDS, repeat=3))
    rest = msgspec.json.encode(random.Random(0).choices(IDS, k=max(1, long - 3)))[1:]

    def long_prompt() -> Awaitable[object]:
        prompt = msgspec.json.encode(next(beginnings))[:-1] + b"," + rest
        return post(_COMPLETIONS, prompt=msgspec.Raw(prompt))()

    scored = {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "top_logprobs": 20}
    unread = msgspec.json.encode(shared | scored | {"max_tokens": min(long, 512), "stream": True})
    loads: dict[str, tuple[int, Send]] = {
        "logprobs": (2, post(_CHAT, **scored, n=10, max_tokens=long)),
        "many choices": (1, post(_COMPLETIONS, prompt="Hello", n=128, max_tokens=min(long, 1024))),
        "many prompts": (1, post(_COMPLETIONS, prompt=["Hello"] * 2048, max_tokens=min(long, 64))),
        "long prompts": (2000, long_prompt),
        "unread streams": (100, partial(http.leave_unread, _CHAT, unread)),
        "large bodies": (8, post(_COMPLETIONS, prompt="Hello", user="u" * _BODY_BYTES)),
    }
    if grpc is not None:
        loads["large gRPC messages"] = 40, grpc.sender_of_padding(_MESSAGE_BYTES)
        loads["silent gRPC calls"] = 40, grpc.send_nothing
    return loads


async def _repeat(send: Send, tally: Tally, delay: float) -> None:
    await asyncio.sleep(delay)
    while True:
        try:
            await send()
            tally.answered += 1
        except RefusedError as refusal:
            tally.refused += 1
            await asyncio.sleep(refusal.wait_seconds)
        except RequestFailedError as error:
            # A server may be too small for a request, or have too short a queue, if it says so.
            if TOO_LARGE in str(error) or "max_queue_size" in str(error):
                tally.refused += 1
            else:
                tally.errors[str(error)] += 1
            await asyncio.sleep(_PAUSE_AFTER_ERROR_SECONDS)
