"""Passes another server's stream of events on to a client."""

from collections.abc import AsyncIterable
from functools import partial

from tailrace.errors import TailraceError
from tailrace.protocols import anthropic, openai
from tailrace.protocols.http import Exchange, json_event, named_event

RESPONSES_PATH = "/v1/responses"

_END_OF_EVENT = b"\n\n"


async def relay_events(exchange: Exchange, pieces: AsyncIterable[bytes]) -> None:
    """Only whole events, so that one with an error can follow wherever the stream breaks off."""
    await exchange.start_events(partial(_error_events, exchange.path))
    unfinished = b""
    async for data in pieces:
        events, end, unfinished = (unfinished + data).rpartition(_END_OF_EVENT)
        if end:
            await exchange.send_events(events + end, last=False)
    await exchange.send_events(unfinished, last=True)


def _error_events(path: str, error: TailraceError) -> bytes:
    if path.startswith(anthropic.PATH):
        return named_event(anthropic.error_body(error))
    body = openai.error_body(error)
    if path.startswith(RESPONSES_PATH):
        return named_event({**body["error"], "type": "error", **body})
    return json_event(body) + b"data: [DONE]\n\n"
