"""Streamed requests to a server on loopback, through the client of `tailrace bench`."""

import asyncio
import itertools
import json
import time
from collections.abc import Sequence
from typing import Any

import aiohttp

from tailrace.bench.load import Reply
from tailrace.bench.targets.server import open_session, read_stream

HOST = "127.0.0.1"
TIMEOUT = aiohttp.ClientTimeout(total=1800)


def completion(prompt: list[int], new_tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}


def gaps_of(reply: Reply) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(reply.arrivals)]


async def stream(port: int, request: dict[str, Any]) -> Reply:
    route = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    body = json.dumps({**request, "stream": True, "stream_options": {"include_usage": True}})
    async with (
        open_session(None, TIMEOUT) as session,
        session.post(f"http://{HOST}:{port}{route}", data=body, allow_redirects=False) as response,
    ):
        reply = await read_stream(response)
    if request.get("ignore_eos") and reply.output_tokens != request["max_tokens"]:
        raise RuntimeError(f"Asked for {request['max_tokens']} tokens, got {reply.output_tokens}")
    return reply


def run_clients(port: int, clients: Sequence[Sequence[dict[str, Any]]]) -> tuple[float, list[Reply]]:
    """Each client sends its requests one after another. Returns output tokens per second, and the replies."""

    async def client(requests: Sequence[dict[str, Any]]) -> list[Reply]:
        return [await stream(port, request) for request in requests]

    async def crowd() -> tuple[float, list[Reply]]:
        start = time.perf_counter()
        replies = list(itertools.chain(*await asyncio.gather(*map(client, clients))))
        return sum(each.output_tokens for each in replies) / (time.perf_counter() - start), replies

    return asyncio.run(crowd())
