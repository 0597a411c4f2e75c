"""A server's ASGI application: every protocol's routes, and those that belong to none."""

import asyncio
import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from tailrace.protocols import anthropic, openai
from tailrace.protocols.http import Exchange, Headers, Route
from tailrace.server.access import ApiKey, OriginPolicy
from tailrace.server.routed_app import RoutedApp, is_kserve
from tailrace.service import ModelManager
from tailrace.version import __version__


async def send_page(exchange: Exchange) -> None:
    page, headers = _page()
    await exchange.reply(page, b"text/html; charset=utf-8", headers=headers)


@cache
def _page() -> tuple[bytes, Headers]:
    """The browser is told to run the page's own script and nothing else, and to call only this server."""
    page = Path(__file__).with_name("page.html").read_bytes()
    own = [
        b"%s-src 'sha256-%s'" % (kind, base64.b64encode(hashlib.sha256(text).digest()))
        for kind, text in re.findall(rb"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    ]
    policy = b"; ".join([b"default-src 'none'", *own, b"connect-src 'self'", b"frame-ancestors 'none'"])
    return page, [(b"content-security-policy", policy), (b"x-content-type-options", b"nosniff")]


class App(RoutedApp):
    def __init__(self, models: ModelManager, key: ApiKey | None, origin_policy: OriginPolicy) -> None:
        self._models = models
        routes = [
            *openai.OpenAiApi(models).routes,
            *anthropic.routes(models),
            Route("GET", "", send_page, needs_key=False),
            Route("GET", "/health", self._health, needs_key=False),
            Route("GET", "(/prometheus)?/metrics", self._metrics),
            Route("GET", "/version", self._version),
        ]
        super().__init__(routes, key, origin_policy)

    @cached_property
    def _kserve_routes(self) -> list[Route]:
        from tailrace.protocols.kserve.rest import routes

        return routes(self._models)

    def _routes_for(self, path: str) -> Sequence[Route]:
        return self._kserve_routes if is_kserve(path) else self._routes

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
