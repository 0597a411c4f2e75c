"""The event loop's own task: listen, announce the model, and drain when it is time to stop."""

import asyncio
import logging
import socket
import time

import uvloop

from tailrace.server.alarm import Alarm
from tailrace.server.app import App
from tailrace.server.http_listener import HttpListener
from tailrace.server.listen import is_loopback, url_of
from tailrace.server.options import ServeArgs
from tailrace.server.sites import SitePolicy
from tailrace.service import ModelManager, ModelService

logger = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.02
_LAST_STEP_SECONDS = 2.0


def supervise(args: ServeArgs, sockets: list[socket.socket], models: ModelManager, alarm: Alarm) -> None:
    """Returns after a signal, a failed load or the engine's death, with every request answered."""
    uvloop.run(_supervise(args, sockets, models, alarm))


async def _supervise(
    args: ServeArgs, sockets: list[socket.socket], models: ModelManager, alarm: Alarm
) -> None:
    changed = asyncio.Event()
    loop = asyncio.get_running_loop()
    alarm.on_ring = lambda: loop.call_soon_threadsafe(changed.set)
    url = url_of(sockets[0])
    sites = SitePolicy(args.origins(), args.hosts(), args.host, all(map(is_loopback, sockets)))
    http = HttpListener(App(models, args.api_key, sites), sockets)
    http.task.add_done_callback(lambda _: changed.set())

    is_announced = False
    while not (alarm.signalled or models.load_error or models.engine_died or http.task.done()):
        if models.service is not None and not is_announced:
            _announce(models.name, url, models.service)
            is_announced = True
        await changed.wait()
        changed.clear()

    # The listener stays open while we drain, so that probes and new requests get a 503.
    models.drain()
    if alarm.signalled:
        grace = args.shutdown_grace
        logger.info("Shutting down. Open requests have %g s to finish; a second signal ends at once", grace)
        deadline = time.monotonic() + grace
        while http.is_busy and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
    await asyncio.to_thread(models.shutdown, _LAST_STEP_SECONDS)
    await http.close()


def _announce(name: str, url: str, service: ModelService) -> None:
    if defaults := service.sampling_defaults:
        logger.info(
            "Sampling defaults from generation_config.json: %s (--generation_config trtllm turns them off)",
            ", ".join(f"{setting}={value}" for setting, value in defaults.items()),
        )
    logger.info("Serving %s on %s: %s", name, url, service.info.summary)
