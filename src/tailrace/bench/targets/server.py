"""Any OpenAI-compatible server."""

import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from tailrace.bench.datasets.rows import Row
from tailrace.bench.errors import RequestFailedError
from tailrace.bench.load import Reply, Send
from tailrace.bench.options import SamplerOptions, Server
from tailrace.bench.targets.http_calls import failures_named, open_session, refusal_in
from tailrace.bench.targets.openai_replies import EventStream, read_whole
from tailrace.errors import ConfigError
from tailrace.version import __version__

_ROUTES = {"completions": "/completions", "chat": "/chat/completions"}
_CONNECT_SECONDS = 60


def route_url(server: Server) -> str:
    """`server.url` is the server's root, its API's base such as `/v1`, or the route itself."""
    try:
        parts = urlsplit(server.url if "://" in server.url else f"http://{server.url}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError("--url must look like http://localhost:8000.")
    if parts.username is not None:
        raise ConfigError("--url cannot hold a user name or password. Use --api_key.")
    path = parts.path.rstrip("/") or "/v1"
    if not path.endswith("/completions"):
        path += _ROUTES[server.endpoint]
    elif path.endswith(_ROUTES["chat"]) != (server.endpoint == "chat"):
        raise ConfigError(f"--url ends in {path}, but --endpoint is {server.endpoint}.")
    return parts._replace(path=path, fragment="").geturl()


class ServerTarget:
    iterations: Sequence[object] = ()

    def __init__(
        self, server: Server, sampler: SamplerOptions, decode: Callable[[list[int]], str], *, streaming: bool
    ) -> None:
        """`decode` is called only if text must be sent for a row that has none."""
        self._server, self._decode, self._streaming = server, decode, streaming
        self._url = route_url(server)
        self._fields = {"model": server.model, "temperature": 0, "ignore_eos": True, **sampler.given()}
        if streaming:
            self._fields |= {"stream": True, "stream_options": {"include_usage": True}}
        if server.endpoint == "chat" and sampler.logprobs is not None:
            self._fields |= {"logprobs": True, "top_logprobs": sampler.logprobs}

    def prepare(self, row: Row) -> Send:
        return self._request(self._prompt(row), row.output_tokens)

    def prepare_warm_up(self, rows: Sequence[Row], count: int) -> list[Send]:
        """Servers share no way to go round the cache, so these start as no measured prompt does."""
        first_ids = Counter(row.input_ids[0] for row in rows if row.input_ids)
        # Among the lowest ids, since a bad row's may be outside the vocabulary.
        highest = min(max(first_ids, default=0), len(first_ids)) or 1
        rarest_id = min(range(highest + 1), key=first_ids.__getitem__)
        requests = []
        for number, row in enumerate(itertools.islice(itertools.cycle(rows), count)):
            prompt, mark = self._prompt(row), f"~{number} "
            prompt = mark + prompt[len(mark) :] if isinstance(prompt, str) else [rarest_id, *prompt[1:]]
            requests.append(self._request(prompt, row.output_tokens))
        return requests

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        timeout = aiohttp.ClientTimeout(total=self._server.timeout, sock_connect=_CONNECT_SECONDS)
        async with open_session(self._server.api_key, timeout) as self._session:
            yield

    @contextmanager
    def measuring(self) -> Iterator[None]:
        began, busy_before = time.perf_counter(), time.thread_time()
        try:
            yield
        finally:
            self._cpu_share = (time.thread_time() - busy_before) / (time.perf_counter() - began)

    def close(self) -> None:
        """The connections ended with `connected`."""

    def describe(self) -> dict[str, Any]:
        url = self._url.partition("?")[0]  # A query may hold a key.
        engine = {"model": self._server.model, "version": __version__, "backend": "openai", "url": url}
        return {"engine": engine, "world_info": {"client_cpu_share": self._cpu_share}}

    def compare_with_limits(self) -> dict[str, Any]:
        return {}

    def _prompt(self, row: Row) -> str | list[int]:
        if (
            row.input_ids is not None
            and self._server.endpoint == "completions"
            and not self._server.send_text
        ):
            return row.input_ids
        return row.prompt or self._decode(row.input_ids or [])

    def _request(self, prompt: str | list[int], max_tokens: int) -> Send:
        body: dict[str, Any] = {"prompt": prompt}
        if self._server.endpoint == "chat":
            body = {"messages": [{"role": "user", "content": prompt}]}
        body |= {"max_tokens": max_tokens, **self._fields, **self._server.extra_body}
        fields = {name: value for name, value in body.items() if value is not None}
        return partial(self._send, msgspec.json.encode(fields))

    async def _send(self, body: bytes) -> Reply:
        try:
            with failures_named():
                async with self._session.post(self._url, data=body, allow_redirects=False) as response:
                    return await self._read(response)
        except TimeoutError:
            raise RequestFailedError(f"Not done in {self._server.timeout:g} s (--request_timeout).") from None

    async def _read(self, response: aiohttp.ClientResponse) -> Reply:
        if response.status != 200:
            raise await refusal_in(response)
        if not self._streaming:
            return read_whole(await response.read())
        if response.content_type != "text/event-stream":
            raise RequestFailedError(f"A stream was asked for, and {response.content_type} came.")
        return await _follow(response.content)


async def _follow(content: aiohttp.StreamReader) -> Reply:
    events = EventStream()
    async for piece in content.iter_any():
        events.feed(piece, time.perf_counter())
    return events.reply()
