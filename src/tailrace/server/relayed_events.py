"""Passes another server's reply on to a client, a piece at a time."""

from collections.abc import AsyncIterable
from functools import partial

import aiohttp

from tailrace.errors import TailraceError
from tailrace.memory import budget
from tailrace.protocols import anthropic, openai
from tailrace.protocols.http import Exchange, Headers, json_event, named_event

RESPONSES_PATH = "/v1/responses"

_END_OF_EVENT = b"\n\n"


async def relay_events(exchange: Exchange, pieces: AsyncIterable[bytes]) -> None:
    """Only whole events, so that one with an error can follow wherever the stream breaks off."""
    await exchange.start_events(partial(_error_events, exchange.path))
    unfinished = bytearray()
    with budget.reserve() as memory:
        async for data in pieces:
            unfinished += data
            memory.resize(len(unfinished))
            # The end of an event may lie across two pieces.
            start = max(0, len(unfinished) - len(data) - 1)
            if (end := unfinished.rfind(_END_OF_EVENT, start)) >= 0:
                events = bytes(unfinished[: end + len(_END_OF_EVENT)])
                del unfinished[: len(events)]
                await exchange.send(events, last=False)
    await exchange.send(bytes(unfinished), last=True)


async def relay_body(exchange: Exchange, reply: aiohttp.ClientResponse, headers: Headers) -> None:
    """Never holds all of it: a reply with logprobs can have hundreds of megabytes."""
    content = [pair for pair in reply.raw_headers if pair[0].lower() in (b"content-type", b"content-length")]
    await exchange.start(reply.status, [*content, *headers])
    async for data in reply.content.iter_any():
        await exchange.send(data, last=False)
    await exchange.send(b"", last=True)


def _error_events(path: str, error: TailraceError) -> bytes:
    if path.startswith(anthropic.PATH):
        return named_event(anthropic.error_body(error))
    body = openai.error_body(error)
    if path.startswith(RESPONSES_PATH):
        return named_event({**body["error"], "type": "error", **body})
    return json_event(body) + b"data: [DONE]\n\n"
