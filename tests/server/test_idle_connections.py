"""A connection on which no request is being served is closed in time, whatever trickles in."""

import asyncio
import socket

import pytest

from tailrace.protocols.http import Exchange
from tailrace.server import http_listener

PATIENCE = 0.3
WHOLE = b"GET / HTTP/1.1\r\n\r\n"
HALF = b"GET / HTTP/1.1\r\nA: "


async def slow_app(scope, receive, send):
    await asyncio.sleep(2 * PATIENCE)
    await Exchange(scope, receive, send).reply(b"answer")


async def read_until_closed(first, trickle):
    server_socket = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server_socket.getsockname())
    client.sendall(first)  # Before the server's clock starts.
    listener = http_listener.HttpListener(slow_app, [server_socket])
    reader, writer = await asyncio.open_connection(sock=client)
    received = b""
    try:
        async with asyncio.timeout(60):
            while not reader.at_eof():
                try:
                    received += await asyncio.wait_for(reader.read(4096), PATIENCE / 5)
                except TimeoutError:
                    writer.write(trickle)
    except ConnectionError:
        pass
    finally:
        writer.close()
        await listener.close()
    return received


@pytest.mark.parametrize(
    ("first", "trickle", "answers"),
    [
        (b"", b"", 0),
        (HALF, b"a", 0),
        (WHOLE, b"\r\n", 1),
        (WHOLE + WHOLE + HALF, b"a", 2),
        (b"POST / HTTP/1.1\r\nContent-Length: 9999\r\n\r\n", b"a", 1),
    ],
    ids=["silent", "half a head", "blank lines", "pipelined", "body after the reply"],
)
def test_is_closed_but_never_during_a_request(monkeypatch, first, trickle, answers):
    monkeypatch.setattr(http_listener, "_KEEP_ALIVE_SECONDS", PATIENCE)
    assert asyncio.run(read_until_closed(first, trickle)).count(b"answer") == answers
