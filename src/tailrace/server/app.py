"""A server's ASGI application: every protocol's routes, and those that belong to none."""

import asyncio
from collections.abc import Sequence
from functools import cached_property

from tailrace.protocols import anthropic, openai
from tailrace.protocols.http import Exchange, Route
from tailrace.server.api_key import ApiKey
from tailrace.server.page import send_page
from tailrace.server.routed_app import RoutedApp, is_kserve
from tailrace.server.sites import SitePolicy
from tailrace.service import ModelManager
from tailrace.version import __version__


class App(RoutedApp):
    def __init__(self, models: ModelManager, key: ApiKey | None, sites: SitePolicy) -> None:
        self._models = models
        routes = [
            *openai.OpenAiApi(models).routes,
            *anthropic.routes(models),
            Route("GET", "", send_page, needs_key=False),
            Route("GET", "/health", self._health, needs_key=False),
            Route("GET", "(/prometheus)?/metrics", self._metrics),
            Route("GET", "/version", self._version),
        ]
        super().__init__(routes, key, sites)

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
