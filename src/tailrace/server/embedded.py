"""The models and the HTTP handlers of a server, without a listener, for batch jobs and replicas."""

import threading
from collections.abc import Callable, Sequence

from tailrace.config import ModelSpec
from tailrace.errors import UnavailableError
from tailrace.protocols.http import Exchange, Route
from tailrace.server.access import OriginPolicy
from tailrace.server.app import App
from tailrace.service import ModelManager


class _OfflineApp(App):
    """Submits requests as offline work, which favours throughput over the latency of each token."""

    def _route(self, exchange: Exchange) -> Route:
        exchange.submit = lambda service, generation: service.submit([generation], offline=True)
        return super()._route(exchange)


class EmbeddedServer:
    """The constructor blocks until the models have loaded. `app` has no API key and no port."""

    def __init__(
        self,
        specs: Sequence[ModelSpec],
        on_death: Callable[[BaseException], None] = lambda _: None,
        *,
        is_offline: bool = False,
    ) -> None:
        self._on_death = on_death
        self._settled = threading.Event()
        self._has_loaded = False
        self.models = ModelManager(specs, self._on_change)
        self.models.start()
        self._settled.wait()
        if self.models.failure is not None:
            self.models.shutdown(timeout=None)
            raise self.models.failure
        self.app = (_OfflineApp if is_offline else App)(
            self.models, None, OriginPolicy(set(), set(), "", is_loopback=False)
        )

    def _on_change(self) -> None:
        if (failure := self.models.failure) is None:
            try:
                self.models.check_ready()
            except UnavailableError:
                return
            self._has_loaded = True
        elif self._has_loaded:
            self._on_death(failure)
        self._settled.set()
