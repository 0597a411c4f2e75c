"""Carries one request to a replica, and its reply back."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote

import aiohttp
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from tailrace.errors import OverloadedError, UnavailableError
from tailrace.protocols.http import ClientLeftError, Exchange
from tailrace.replicas.replica import NO_TICKET, TICKET_HEADER, Ticket
from tailrace.server.relayed_events import relay_body, relay_events

_TRIES = 4
_CONNECT_SECONDS = 10
_REPLICA_LOST = "The replica that held this request has failed. Send it again."

Cut = Callable[[Exception], None]
"""Ends a request from outside, with this error."""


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
