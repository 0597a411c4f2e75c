"""The calls of a stress run over HTTP."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from io import BytesIO
from typing import Any

import aiohttp
import msgspec

from tailrace.bench.errors import RefusedError, RequestFailedError
from tailrace.bench.load import Reply
from tailrace.bench.stress.deployment import Deployment
from tailrace.bench.stress.requests import Request
from tailrace.bench.targets.http_calls import failures_named, open_session, refusal_in
from tailrace.bench.targets.openai_replies import EventStream

_LONGEST_REPLY = 2**26


class HttpClient:
    """Is made on the running event loop."""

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
