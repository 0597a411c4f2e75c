"""The event loop's own task: listen, announce the models, and drain when it is time to stop."""

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol, Self

import uvloop

from tailrace.errors import TailraceError
from tailrace.server.access import ApiKey
from tailrace.server.listen import Tls, is_loopback
from tailrace.server.options import ServeArgs
from tailrace.service import ModelManager, ServedAdapter, ServedModel

logger = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.02
_LAST_STEP_SECONDS = 2.0


class Alarm:
    """Within its block, SIGINT or SIGTERM sets `signalled`, and the `fatal`th signal ends the process.

    Only the main thread can have signals.
    """

    def __init__(self, fatal: int = 2, also: Sequence[signal.Signals] = ()) -> None:
        self.signals = 0
        self.on_ring: Callable[[], object] = lambda: None
        self._fatal, self._numbers = fatal, (signal.SIGINT, signal.SIGTERM, *also)

    @property
    def signalled(self) -> bool:
        return self.signals > 0

    def __enter__(self) -> Self:
        numbers = self._numbers if threading.current_thread() is threading.main_thread() else ()
        self._earlier = {number: signal.signal(number, self._on_signal) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def ring(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self.on_ring()

    def _on_signal(self, number: int, _: object) -> None:
        self.signals += 1
        if self.signals == self._fatal:
            os._exit(128 + number)
        self.ring()


class Ports(NamedTuple):
    http: list[socket.socket]
    grpc: list[socket.socket]
    tls: Tls | None
    urls: str


class Listener(Protocol):
    task: asyncio.Task[None]

    @property
    def is_busy(self) -> bool: ...

    async def close(self) -> None: ...


def supervise(args: ServeArgs, ports: Ports, models: ModelManager, alarm: Alarm) -> None:
    """Returns after a signal or the models' failure, with every request answered."""
    uvloop.run(_supervise(args, ports, models, alarm))


async def _supervise(args: ServeArgs, ports: Ports, models: ModelManager, alarm: Alarm) -> None:
    changed = asyncio.Event()
    loop = asyncio.get_running_loop()
    alarm.on_ring = lambda: loop.call_soon_threadsafe(changed.set)
    listeners: list[Listener] = []
    try:
        _listen(args, ports, models, listeners)
        for listener in listeners:
            listener.task.add_done_callback(lambda _: changed.set())
        announced: list[ServedModel] = []
        while not (alarm.signalled or models.failure):
            if stopped := [listener.task for listener in listeners if listener.task.done()]:
                raise TailraceError(f"A listener has stopped: {stopped[0].exception()!r}.")
            ready = [model for model in models.served() if model.state == "ready"]
            for model in ready:
                if model not in announced:
                    _announce(model, ports.urls)
            announced = ready
            await changed.wait()
            changed.clear()
        # The listeners stay open while we drain, so that probes and new requests are told why they fail.
        models.drain()
        if not models.failure:
            await wait_for_open_requests(listeners, args.shutdown_grace)
    finally:
        await asyncio.to_thread(models.shutdown, _LAST_STEP_SECONDS)
        await asyncio.gather(*(listener.close() for listener in listeners), return_exceptions=True)


def _listen(args: ServeArgs, ports: Ports, models: ModelManager, listeners: list[Listener]) -> None:
    key = None if args.api_key is None else ApiKey(args.api_key)
    if ports.grpc:
        from tailrace.server.grpc_listener import GrpcListener

        listeners.append(GrpcListener(models, key, ports.tls, ports.grpc))
    if ports.http:
        from tailrace.server.access import OriginPolicy
        from tailrace.server.app import App
        from tailrace.server.http_listener import HttpListener

        origin_policy = OriginPolicy(
            args.origins(), args.hosts(), args.host, all(map(is_loopback, ports.http))
        )
        if args.internal_request_auth_key is None:
            app = App(models, key, origin_policy)
        else:
            from tailrace.server.disaggregated.worker import WorkerApp

            app = WorkerApp(models, key, origin_policy, args.internal_request_auth_key, args.server_role)
        listeners.append(HttpListener(app, ports.http, ports.tls))


async def wait_for_open_requests(listeners: list[Listener], grace: float) -> None:
    logger.info("Shutting down. Open requests have %g s to finish; a second signal ends at once", grace)
    deadline = time.monotonic() + grace
    while any(listener.is_busy for listener in listeners) and time.monotonic() < deadline:
        await asyncio.sleep(_DRAIN_POLL_SECONDS)


def _announce(model: ServedModel, urls: str) -> None:
    if isinstance(model, ServedAdapter):
        logger.info("Serving %s on %s: an adapter of %s", model.name, urls, model.base.name)
        return
    service = model.service
    if service is not None and (defaults := service.sampling_defaults):
        logger.info(
            "Sampling defaults from generation_config.json: %s (--generation_config trtllm turns them off)",
            ", ".join(f"{setting}={value}" for setting, value in defaults.items()),
        )
    logger.info(
        "Serving %s on %s: %s",
        model.name,
        urls,
        "it returns its inputs" if service is None else service.info.summary,
    )
