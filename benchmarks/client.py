"""A light client for streamed replies, on loopback. It only notes times while a stream runs."""

import asyncio
import itertools
import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 1800


class Stream(NamedTuple):
    arrivals: list[float]
    """When each event with text came, by `time.perf_counter`."""
    tokens: int

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


def completion(prompt: list[int], new_tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}


async def stream(port: int, request: dict[str, Any]) -> Stream:
    route = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    body = json.dumps({**request, "stream": True, "stream_options": {"include_usage": True}}).encode()
    head = (
        f"POST {route} HTTP/1.1\r\nHost: {HOST}:{port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            writer.write(head.encode() + body)
            status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
            if status != 200:
                raise RuntimeError(f"HTTP {status}: {await reader.read(1000)!r}")
            chunks = []
            while size := int(await reader.readline(), 16):
                chunks.append(((await reader.readexactly(size + 2))[:-2], time.perf_counter()))
    finally:
        writer.close()
    result = parse_events(chunks)
    if request.get("ignore_eos") and result.tokens != request["max_tokens"]:
        raise RuntimeError(f"Asked for {request['max_tokens']} tokens, got {result.tokens}")
    return result


def parse_events(chunks: Sequence[tuple[bytes, float]]) -> Stream:
    """Server-sent events, from the pieces of a body and their times."""
    arrivals, tokens, unfinished = [], 0, b""
    for chunk, moment in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            if "error" in event:
                raise RuntimeError(f"The stream failed: {event['error']}")
            if any(each.get("text") or each.get("delta", {}).get("content") for each in event["choices"]):
                arrivals.append(moment)
            if event.get("usage"):
                tokens = event["usage"]["completion_tokens"]
    return Stream(arrivals, tokens)


def run_clients(port: int, clients: Sequence[Sequence[dict[str, Any]]]) -> tuple[float, list[Stream]]:
    """Each client sends its requests one after another. Returns output tokens per second, and the streams."""

    async def client(requests: Sequence[dict[str, Any]]) -> list[Stream]:
        return [await stream(port, request) for request in requests]

    async def crowd() -> tuple[float, list[Stream]]:
        start = time.perf_counter()
        streams = list(itertools.chain(*await asyncio.gather(*map(client, clients))))
        return sum(each.tokens for each in streams) / (time.perf_counter() - start), streams

    return asyncio.run(crowd())
