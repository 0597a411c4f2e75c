"""uvicorn, started and stopped on our terms."""

import asyncio
import socket
import ssl
from collections.abc import Generator
from contextlib import contextmanager
from typing import Protocol

import uvicorn

from tailrace.protocols.http import Message, Receive, Send
from tailrace.server.http_connection import HttpConnection
from tailrace.server.listen import BACKLOG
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

    def __init__(self, app: App, sockets: list[socket.socket], tls: Tls | None = None) -> None:
        self._app = app
        authorities = tls.client_authorities if tls else None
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
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            workers=1,
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
            ssl_ca_certs=str(authorities) if authorities else None,
            ssl_cert_reqs=ssl.CERT_REQUIRED if authorities else ssl.CERT_NONE,
        )
        self._server = _Server(config)
        self.task = asyncio.create_task(self._server.serve(sockets))

    @property
    def is_busy(self) -> bool:
        """A reply is not done until it has left our buffers."""
        connections = self._server.server_state.connections
        return self._app.open_exchanges > 0 or any(
            each.transport.get_write_buffer_size() for each in connections
        )

    async def close(self) -> None:
        """Gives replies a moment to go out, then cuts off the clients that do not read them."""
        self._server.should_exit = True
        await asyncio.wait([self.task], timeout=_LAST_WRITES_SECONDS)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        self._server.force_exit = True
        await self.task
