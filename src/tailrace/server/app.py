"""The ASGI application: who may call, routing, errors, and the routes that belong to no protocol."""

import asyncio
import re
from functools import cached_property, lru_cache

from tailrace.errors import TailraceError
from tailrace.protocols import anthropic, openai
from tailrace.protocols.faults import as_told
from tailrace.protocols.http import ClientLeftError, Exchange, HttpError, Message, Receive, Route, Send
from tailrace.protocols.statuses import as_http_error
from tailrace.server.api_key import WRONG_KEY, ApiKey
from tailrace.server.page import send_page
from tailrace.server.sites import SitePolicy, answer_preflight, is_preflight
from tailrace.service import ModelManager
from tailrace.version import __version__

_REMEMBERED_PATH_LENGTH = 256


class App:
    def __init__(self, models: ModelManager, key: ApiKey | None, sites: SitePolicy) -> None:
        self.open_exchanges = 0
        self._models = models
        self._sites = sites
        self._key = key
        self._known_matches = lru_cache(256)(self._matches)
        self._routes = [
            *openai.OpenAiApi(models).routes,
            *anthropic.routes(models),
            Route("GET", "", send_page, needs_key=False),
            Route("GET", "/health", self._health, needs_key=False),
            Route("GET", "(/prometheus)?/metrics", self._metrics),
            Route("GET", "/version", self._version),
        ]

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        self.open_exchanges += 1
        try:
            self._sites.check(exchange)
            # A browser sends no key with a preflight.
            await (answer_preflight if is_preflight(exchange) else self._route(exchange).handle)(exchange)
        except ClientLeftError:
            pass
        except Exception as error:
            await send_error(exchange, as_told(error))
        finally:
            self.open_exchanges -= 1

    @cached_property
    def _kserve_routes(self) -> list[Route]:
        from tailrace.protocols.kserve.rest import routes

        return routes(self._models)

    def _matches(self, path: str) -> list[tuple[Route, re.Match[str]]]:
        routes = self._kserve_routes if _is_kserve(path) else self._routes
        return [(route, match) for route in routes if (match := route.match(path))]

    def _route(self, exchange: Exchange) -> Route:
        path = exchange.path.removesuffix("/")
        matches = (self._known_matches if len(path) < _REMEMBERED_PATH_LENGTH else self._matches)(path)
        if not matches or any(route.needs_key for route, _ in matches):
            self._check_key(exchange)
        if not matches:
            raise HttpError(404, "not_found", f"There is no route {exchange.path[:200]!r}.")
        for route, match in matches:
            if route.method == ("GET" if exchange.method == "HEAD" else exchange.method):
                exchange.path_params = match.groupdict()
                return route
        allowed = ", ".join(route.method for route, _ in matches)
        raise HttpError(
            405, "method_not_allowed", f"This route takes {allowed}.", [(b"allow", allowed.encode())]
        )

    def _check_key(self, exchange: Exchange) -> None:
        if self._key and not self._key.admits(
            exchange.header(b"authorization"), exchange.header(b"x-api-key")
        ):
            raise HttpError(401, "invalid_api_key", WRONG_KEY, [(b"www-authenticate", b"Bearer")])

    async def _health(self, exchange: Exchange) -> None:
        self._models.check_ready()
        await exchange.reply_json({"status": "ok"})

    async def _version(self, exchange: Exchange) -> None:
        await exchange.reply_json({"version": __version__})

    async def _metrics(self, exchange: Exchange) -> None:
        text = await asyncio.to_thread(self._render_metrics)
        await exchange.reply(text, b"text/plain; version=0.0.4; charset=utf-8")

    def _render_metrics(self) -> bytes:
        # Imported by the first scrape, and off the event loop, to spare the start-up.
        from tailrace.server.prometheus import render

        return render(self._models)


async def send_error(exchange: Exchange, error: TailraceError) -> None:
    if exchange.error_events is not None:
        await exchange.send_events(exchange.error_events(error), last=True)
        return
    error = as_http_error(error)
    error_body = anthropic.error_body if exchange.path.startswith(anthropic.PATH) else openai.error_body
    body = {"error": str(error)} if _is_kserve(exchange.path) else error_body(error)
    await exchange.reply_json(body, error.status, error.headers)


def _is_kserve(path: str) -> bool:
    return (path == "/v2" or path.startswith("/v2/")) and not path.startswith("/v2/rerank")
