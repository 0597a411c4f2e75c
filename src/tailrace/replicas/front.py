"""The ASGI application in front of the replicas. It carries each request to one of them, and its reply back."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from tailrace.errors import InvalidRequestError, OverloadedError, UnavailableError
from tailrace.protocols.http import ClientLeftError, Exchange, HttpError, Route
from tailrace.protocols.offload import big_work, pool_for, prepare_on, run_on
from tailrace.replicas import status
from tailrace.replicas.replica import NO_TICKET, TICKET_HEADER, Ticket
from tailrace.replicas.router import prefix_marks
from tailrace.server.access import ApiKey, OriginPolicy
from tailrace.server.app import send_page
from tailrace.server.relayed_events import RESPONSES_PATH, relay_body, relay_events
from tailrace.server.routed_app import RoutedApp

_TRIES = 4
_CONNECT_SECONDS = 10
_REPLICA_LOST = "The replica that held this request has failed. Send it again."

Cut = Callable[[Exception], None]
"""Ends a request from outside, with this error."""

_POSTS = (
    "/v1/(chat/completions|completions|embeddings|responses(/input_tokens)?|messages(/count_tokens)?)"
    "|(/v1|/v2)?/rerank|/(de)?tokenize"
)
_STATUS_SECONDS = 1.0
_NO_STORE = "Replicas store no responses, since the next request may reach another. Send the whole input."


class _NotBegunError(Exception):
    """The replica never saw the request, so another may have it."""


class Relay:
    def __init__(self, replicas: DeploymentHandle[Any]) -> None:
        self._leases = replicas.options(method_name="lease", stream=True)
        self._cuts: set[Cut] = set()
        self._watchers: set[asyncio.Task[None]] = set()

    async def forward(self, exchange: Exchange, path: str, body: bytes, marks: list[bytes]) -> None:
        """Closing the connection to the replica is what stops its work."""
        reasons: list[Exception] = []

        def cut(reason: Exception) -> None:
            reasons.append(reason)
            work.cancel()

        work = asyncio.create_task(self._try_replicas(exchange, path, body, marks, cut))
        self._cuts.add(cut)
        try:
            with exchange.on_disconnect(lambda: cut(ClientLeftError())):
                await work
        except asyncio.CancelledError:
            if not reasons:
                raise
            raise reasons[0] from None
        finally:
            self._cuts.remove(cut)

    async def close(self) -> None:
        for cut in self._cuts:
            cut(UnavailableError("The server is shutting down."))
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )

    async def _try_replicas(
        self, exchange: Exchange, path: str, body: bytes, marks: list[bytes], cut: Cut
    ) -> None:
        """A request that has begun is never tried again: it may be what killed its replica."""
        for _ in range(_TRIES):
            lease: Any = self._leases.remote(marks)
            watcher = None
            try:
                ticket = await _ticket_of(lease)
                watcher = self._watch(lease, cut)
                return await self._exchange(exchange, ticket, path, body)
            except BaseException as error:
                if watcher is not None:
                    watcher.cancel()
                with suppress(RayError, RayServeException):  # It raises again whatever the lease did.
                    lease.cancel()
                if not isinstance(error, _NotBegunError):
                    raise
        raise UnavailableError("No replica could be reached.")

    def _watch(self, lease: Any, cut: Cut) -> asyncio.Task[None]:
        """A node that is lost closes no connections, so only Ray can tell us of it."""

        async def watch() -> None:
            with suppress(RayError, RayServeException):
                try:
                    await anext(lease, None)
                except RayActorError:
                    cut(UnavailableError(_REPLICA_LOST))

        watcher = asyncio.create_task(watch())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return watcher

    async def _exchange(self, exchange: Exchange, ticket: Ticket, path: str, body: bytes) -> None:
        url = f"http://{ticket.address}{quote(path)}"  # No route that is passed on reads the query.
        method = "POST" if exchange.method == "POST" else "GET"
        headers = {TICKET_HEADER: ticket.secret}
        try:
            async with self._session.request(method, url, data=body, headers=headers) as reply:
                if reply.status == NO_TICKET:
                    raise _NotBegunError
                if reply.content_type == "text/event-stream":
                    await relay_events(exchange, reply.content.iter_any())
                else:
                    retry = [pair for pair in reply.raw_headers if pair[0] == b"retry-after"]
                    await relay_body(exchange, reply, retry)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise _NotBegunError from None
        except aiohttp.ClientError:
            raise UnavailableError(_REPLICA_LOST) from None


async def _ticket_of(lease: Any) -> Ticket:
    try:
        ticket: Ticket = await anext(lease)
    except BackPressureError:
        raise OverloadedError from None
    except RayActorError:
        raise _NotBegunError from None
    except RayServeException as error:
        raise UnavailableError(f"No replica takes requests: {error}") from None
    return ticket


class Front(RoutedApp):
    def __init__(
        self, replicas: DeploymentHandle[Any], api_key: str | None, origin_policy: OriginPolicy
    ) -> None:
        self.is_draining = False
        self.relay = Relay(replicas)
        self._replicas = replicas
        self._status: tuple[float, asyncio.Future[Any]] | None = None
        routes = [
            Route("POST", _POSTS, self._forward),
            Route("GET", "/version|/v1/models(/.+)?", self._forward),
            Route("GET", "", send_page, needs_key=False),
            Route("GET", "/health", self._health, needs_key=False),
            Route("GET", "(/prometheus)?/metrics", self._metrics),
            *(Route(method, "/v1/responses/resp_[^/]*", _refuse_stored) for method in ("GET", "DELETE")),
        ]
        super().__init__(routes, None if api_key is None else ApiKey(api_key), origin_policy)

    async def _forward(self, exchange: Exchange) -> None:
        self._check_not_draining()
        path, body = exchange.path.removesuffix("/"), await exchange.read_body()
        body, marks = await prepare_on(pool_for(len(body)), partial(_prepare, path, body), len(body))
        await self.relay.forward(exchange, path, body, marks)

    async def _health(self, exchange: Exchange) -> None:
        self._check_not_draining()
        # Probes need no key, so all that come within a moment share one question to Ray's controller.
        if self._status is None or (self._status[1].done() and time.monotonic() > self._status[0]):
            question = asyncio.to_thread(status.application_status, self._replicas.app_name)
            self._status = time.monotonic() + _STATUS_SECONDS, asyncio.ensure_future(question)
        if not (count := status.running_replicas(await asyncio.shield(self._status[1]))):
            raise UnavailableError("No replica is running.")
        await exchange.reply_json({"status": "ok", "replicas": count})

    async def _metrics(self, exchange: Exchange) -> None:
        reports = await status.gather_metrics(self._replicas)
        text = await run_on(big_work, partial(status.merge_metrics, reports))
        await exchange.reply(text, b"text/plain; version=0.0.4; charset=utf-8")

    def _check_not_draining(self) -> None:
        if self.is_draining:
            raise UnavailableError("The server is shutting down.")


def _prepare(path: str, body: bytes) -> tuple[bytes, list[bytes]]:
    """The body to send on, and its prefix marks."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return body, []  # The replica says what is wrong with it.
    if path.startswith(RESPONSES_PATH):
        for name, off in ("store", b"false"), ("previous_response_id", b"null"):
            if bytes(fields.get(name, off)) not in (off, b"null"):
                raise InvalidRequestError(f"'{name}' cannot be used. {_NO_STORE}", name)
        body = msgspec.json.encode(fields | {"store": False})
    return body, prefix_marks(fields)


async def _refuse_stored(_: Exchange) -> None:
    raise HttpError(404, "not_found", _NO_STORE)
