"""The ASGI application in front of the replicas: what goes on to one of them."""

import asyncio
import time
from functools import partial
from typing import Any

import msgspec
from ray.serve.handle import DeploymentHandle

from tailrace.errors import InvalidRequestError, UnavailableError
from tailrace.protocols.http import Exchange, HttpError, Route
from tailrace.protocols.offload import big_work, pool_for, prepare_on, run_on
from tailrace.replicas import status
from tailrace.replicas.prefixes import prefix_marks
from tailrace.replicas.relay import Relay
from tailrace.server.api_key import ApiKey
from tailrace.server.page import send_page
from tailrace.server.relayed_events import RESPONSES_PATH
from tailrace.server.routed_app import RoutedApp
from tailrace.server.sites import SitePolicy

_POSTS = (
    "/v1/(chat/completions|completions|embeddings|responses(/input_tokens)?|messages(/count_tokens)?)"
    "|(/v1|/v2)?/rerank|/(de)?tokenize"
)
_STATUS_SECONDS = 1.0
_NO_STORE = "Replicas store no responses, since the next request may reach another. Send the whole input."


class Front(RoutedApp):
    def __init__(self, replicas: DeploymentHandle[Any], api_key: str | None, sites: SitePolicy) -> None:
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
        super().__init__(routes, None if api_key is None else ApiKey(api_key), sites)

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
