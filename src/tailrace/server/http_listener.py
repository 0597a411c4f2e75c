"""uvicorn, started and stopped on our terms."""

import asyncio
import socket
from collections.abc import Generator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import uvicorn

from tailrace.protocols.http import Message, Receive, Send
from tailrace.server.connections import Acceptor
from tailrace.server.http_connection import HttpConnection
from tailrace.server.tls import Tls

# Longer than clients and load balancers keep an idle connection, so that it is they who close it.
_KEEP_ALIVE_SECONDS = 75
_LAST_WRITES_SECONDS = 1.0


class App(Protocol):
    open_exchanges: int

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None: ...


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Signals belong to the process, which may have other listeners."""
        yield


class HttpListener:
    """Serves from the moment it is made, on the running event loop."""

    def __init__(
        self, app: App, sockets: list[socket.socket], tls: Tls | None = None, *, descriptors_each: int = 1
    ) -> None:
        """`descriptors_each` is more than 1 if `app` opens connections of its own for a request."""
        self._app = app
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            workers=1,
        )
        self._server = _Server(config)
        self._acceptor = Acceptor(
            sockets,
            tls.context("http/1.1") if tls else None,
            partial(HttpConnection, config, self._server.server_state),
            descriptors_each,
        )
        self.task = asyncio.create_task(self._server.serve(sockets=[]))
        self._acceptor.start()

    @property
    def is_busy(self) -> bool:
        """A reply is not done until it has left our buffers."""
        return self._app.open_exchanges > 0 or self._acceptor.has_unsent

    async def close(self) -> None:
        """Gives replies a moment to go out, then cuts off the clients that do not read them."""
        self._acceptor.stop()
        self._server.should_exit = True
        await asyncio.wait([self.task], timeout=_LAST_WRITES_SECONDS)
        self._acceptor.close_all()
        self._server.force_exit = True
        await self.task
