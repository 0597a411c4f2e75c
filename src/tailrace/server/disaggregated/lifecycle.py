"""The front's life: bind, wait for the workers, serve, and drain."""

import asyncio
import logging
import socket
import time
from contextlib import ExitStack

import uvloop

from tailrace.errors import ConfigError, TailraceError
from tailrace.server.alarm import Alarm
from tailrace.server.disaggregated.agreement import check_agreement
from tailrace.server.disaggregated.calls import open_session
from tailrace.server.disaggregated.front import FrontApp
from tailrace.server.disaggregated.options import Deployment
from tailrace.server.http_listener import HttpListener
from tailrace.server.listen import address_of, is_loopback, listen
from tailrace.server.options import listed_hosts, listed_origins
from tailrace.server.sites import SitePolicy
from tailrace.server.supervisor import wait_for_open_requests

logger = logging.getLogger(__name__)

_START_POLL_SECONDS = 0.02


def serve(deployment: Deployment, start_seconds: float, silence_seconds: float, grace: float) -> int:
    """Runs until a signal, or raises what ended the server."""
    with ExitStack() as cleanup:
        config = deployment.config
        sockets = [
            cleanup.enter_context(each) for each in listen(config.hostname, config.port, "port", "hostname")
        ]
        origins, hosts = listed_origins(config.allowed_origins), listed_hosts(config.allowed_hosts)
        sites = SitePolicy(origins, hosts, config.hostname, all(map(is_loopback, sockets)))
        alarm = cleanup.enter_context(Alarm())
        logger.info("Listening on http://%s, and waiting for the workers", address_of(sockets[0]))
        uvloop.run(_supervise(deployment, sockets, sites, alarm, start_seconds, silence_seconds, grace))
    return 0


async def _supervise(
    deployment: Deployment,
    sockets: list[socket.socket],
    sites: SitePolicy,
    alarm: Alarm,
    start_seconds: float,
    silence_seconds: float,
    grace: float,
) -> None:
    woken, loop = asyncio.Event(), asyncio.get_running_loop()
    alarm.on_ring = lambda: loop.call_soon_threadsafe(woken.set)
    async with open_session(silence_seconds) as session:
        app = FrontApp(deployment, session, sites)
        # A request has a connection to a context server, and one to a generation server.
        listener = HttpListener(app, sockets, descriptors_each=3)
        workers = [*app.context.workers, *app.generation.workers]
        tasks = [listener.task, *(asyncio.create_task(each.watch(session, app.key)) for each in workers)]
        for task in tasks:
            task.add_done_callback(lambda _: woken.set())
        try:
            if await _await_workers(app, alarm, start_seconds):
                app.why_closed = None
                logger.info(
                    "Serving on http://%s: prompts go to %s, and are decoded on %s",
                    address_of(sockets[0]),
                    ", ".join(deployment.context.addresses),
                    ", ".join(deployment.generation.addresses),
                )
                await woken.wait()
            if not alarm.signalled:
                error = next(task for task in tasks if task.done()).exception()
                raise TailraceError(f"A part of the server has stopped: {error!r}.")
            app.why_closed = "The server is shutting down."
            await wait_for_open_requests([listener], grace)
        finally:
            for task in tasks[1:]:
                task.cancel()
            app.fail_open_requests()
            await listener.close()


async def _await_workers(app: FrontApp, alarm: Alarm, seconds: float) -> bool:
    """False after a signal."""
    deadline = time.monotonic() + seconds
    while down := [each for each in (*app.context.workers, *app.generation.workers) if each.fault]:
        if refusing := [each for each in down if each.is_refusing]:
            raise ConfigError(f"The worker {refusing[0].address} cannot be used: {refusing[0].fault}")
        if time.monotonic() > deadline:
            raise ConfigError(
                f"The worker {down[0].address} was not ready within {seconds:g} s "
                f"(--server_start_timeout): {down[0].fault}"
            )
        if alarm.signalled:
            return False
        await asyncio.sleep(_START_POLL_SECONDS)
    check_agreement(app.context, app.generation)
    return not alarm.signalled
