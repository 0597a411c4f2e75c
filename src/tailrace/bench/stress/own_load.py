"""The built-in load of a stress run: rounds over a mix of protocols, and the overload stage."""

import asyncio
import itertools
import random
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import msgspec

from tailrace.bench.errors import RefusedError, RequestFailedError
from tailrace.bench.load import Reply, Result, generate_load
from tailrace.bench.options import Load, Mix, Round
from tailrace.bench.report import Timing, percentiles
from tailrace.bench.stress.http_client import IDS, HttpClient, Request, requests_of
from tailrace.errors import TOO_LARGE

if TYPE_CHECKING:
    from tailrace.bench.stress.grpc_client import GrpcClient

RANKS = ("p50", "p90", "p99")

Percentiles = dict[str, float] | None
"""Milliseconds by percentile, or None if there are no samples."""

Generate = Callable[[Request, Callable[[], None]], Awaitable[Reply]]
"""Calls its second argument for each piece of the reply."""

_LEFT, _REFUSED = "The client left.", "The server was full."
_PAUSE_AFTER_ERROR_SECONDS = 0.1
_MOST_KINDS_OF_ERROR = 100

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_LONG_TOKENS = 8000
_ROOM_FOR_THE_REST = 128
_MESSAGE_BYTES, _BODY_BYTES = 28 * 2**20, 15 * 2**20
# Clients start over this share of the time, so that the first kind does not take all the memory at once.
_RAMP = 0.25
_OVERLOAD_RETRY_SECONDS = 1.0

Send = Callable[[], Awaitable[object]]


class Figures(msgspec.Struct, kw_only=True, frozen=True):
    name: str
    concurrency: int
    seconds: float
    answered: int
    refused: int
    """Requests that were told to retry later. They do not count as failures."""
    disconnected: int
    errors: dict[str, int]
    tokens_per_second: float
    """Output tokens of the answered requests."""
    latency_ms: Percentiles
    first_token_ms: Percentiles
    later_token_ms: Percentiles


def knee_of(sweep: Sequence[Figures]) -> Figures:
    """As TensorRT-LLM's stress test: of the levels in the upper half of the range, the fifth from last."""
    rates = [level.tokens_per_second for level in sweep]
    upper = [level for level in sweep if level.tokens_per_second > (min(rates) + max(rates)) / 2]
    return (upper or sweep)[-5:][0]


class OwnLoad:
    def __init__(self, mix: Mix, protocols: Mapping[str, Generate]) -> None:
        self._mix, self._protocols = mix, protocols

    async def run(self, round: Round, advance: Callable[[], None]) -> Figures:
        tally = _Tally(advance)
        requests = islice(requests_of(self._mix, round.name), round.requests)
        load = Load(concurrency=round.concurrency, duration=round.seconds)
        await generate_load((partial(self._send, each) for each in requests), load, tally.add)
        return tally.figures(round)

    async def _send(self, request: Request) -> Reply:
        pieces = 0

        def on_piece() -> None:
            nonlocal pieces
            if (pieces := pieces + 1) == request.leaves_after_pieces:
                patience.reschedule(0)

        try:
            async with asyncio.timeout(request.leaves_after_seconds) as patience:
                reply = await self._protocols[request.protocol](request, on_piece)
            _check(request, reply)
        except TimeoutError:
            raise RequestFailedError(_LEFT) from None
        except RefusedError as refusal:
            await asyncio.sleep(refusal.wait_seconds)
            raise RequestFailedError(_REFUSED) from None
        except RequestFailedError as error:
            await asyncio.sleep(_PAUSE_AFTER_ERROR_SECONDS)
            raise RequestFailedError(f"{request.protocol}: {error}") from None
        return reply


def _check(request: Request, reply: Reply) -> None:
    if request.regex is None:
        if reply.output_tokens != request.max_tokens:
            raise RequestFailedError("A reply does not have the number of tokens that was asked for.")
    elif reply.text is not None and not re.fullmatch(request.regex, reply.text):
        raise RequestFailedError("A reply does not match its grammar.")


class _Tally:
    """Keeps three numbers of each request, since a soak may have millions."""

    def __init__(self, advance: Callable[[], None]) -> None:
        self._advance, self._began = advance, time.perf_counter()
        self._tokens = 0
        self._ends = Counter[str]()
        self._latencies: list[float] = []
        self._first_tokens: list[float] = []
        self._later_tokens: list[float] = []

    def add(self, result: Result) -> None:
        self._advance()
        if result.reply is None:
            is_listed = len(self._ends) < _MOST_KINDS_OF_ERROR or result.error in (
                _LEFT,
                _REFUSED,
                *self._ends,
            )
            self._ends[str(result.error) if is_listed else "Further kinds of error."] += 1
            return
        timing = Timing.of(result, result.reply)
        self._tokens += result.reply.output_tokens
        self._latencies.append(timing.latency)
        self._first_tokens.append(timing.first_token)
        self._later_tokens += filter(None, [timing.per_output_token])

    def figures(self, round: Round) -> Figures:
        seconds = time.perf_counter() - self._began
        return Figures(
            name=round.name,
            concurrency=round.concurrency,
            seconds=seconds,
            answered=len(self._latencies),
            refused=self._ends.pop(_REFUSED, 0),
            disconnected=self._ends.pop(_LEFT, 0),
            errors=dict(self._ends.most_common()),
            tokens_per_second=self._tokens / seconds,
            latency_ms=_ranked(self._latencies),
            first_token_ms=_ranked(self._first_tokens),
            later_token_ms=_ranked(self._later_tokens),
        )


def _ranked(seconds: list[float]) -> Percentiles:
    found = percentiles(seconds)
    return found and {rank: 1000 * found[rank] for rank in RANKS}


class Tally(msgspec.Struct):
    """Counts for one kind of request. Those that are still open when the time is up are not counted."""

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
            await asyncio.sleep(_OVERLOAD_RETRY_SECONDS)
