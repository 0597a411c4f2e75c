"""Our own load generator, over any mix of protocols, and the figures of a round of load."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from itertools import islice

import msgspec

from tailrace.bench.errors import RefusedError, RequestFailedError
from tailrace.bench.load import Reply, Result, generate_load
from tailrace.bench.options import Load
from tailrace.bench.report import Timing, percentiles
from tailrace.bench.stress.http_client import Request, requests_of
from tailrace.bench.stress.options import Mix, Round

RANKS = ("p50", "p90", "p99")

Percentiles = dict[str, float] | None
"""Milliseconds by rank, or None with nothing to rank."""

Generate = Callable[[Request, Callable[[], None]], Awaitable[Reply]]
"""Calls its second argument for each piece of the reply."""

_LEFT, _REFUSED = "The client left.", "The server was full."
_PAUSE_AFTER_ERROR_SECONDS = 0.1
_MOST_KINDS_OF_ERROR = 100


class Figures(msgspec.Struct, kw_only=True, frozen=True):
    name: str
    concurrency: int
    seconds: float
    answered: int
    refused: int
    """Told to come back later, which is no fault."""
    disconnected: int
    errors: dict[str, int]
    tokens_per_second: float
    """Of output, in the answered requests."""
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
