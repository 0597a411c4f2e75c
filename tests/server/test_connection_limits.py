"""What connections take outside any handler: file descriptors, memory, and time spent not reading."""

import asyncio
import http.client
import json
import socket
import ssl
from contextlib import ExitStack, asynccontextmanager

import grpc
import pytest
import trustme
import uvloop

from tailrace.memory import budget
from tailrace.protocols.http import Exchange
from tailrace.server import connections
from tailrace.server.http_listener import HttpListener
from tailrace.server.listen import Tls, listen
from tests.support.server import Server, finish, wait_until

MIB = 2**20
KSERVE = "/inference.GRPCInferenceService/"
GET = b"GET /%b HTTP/1.1\r\n\r\n"
OPEN_FILES = 200


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """The server's file, and the authority that clients trust."""
    authority, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "own.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    return path, authority.cert_pem.bytes()


@pytest.mark.parametrize("is_tls", [False, True], ids=["plain", "tls"])
def test_at_the_limit_of_open_files(certificate, is_tls):
    path, authority = certificate
    context = ssl.create_default_context(cadata=authority.decode())
    infer = json.dumps({"inputs": [{"name": "a", "datatype": "BYTES", "shape": [1], "data": ["a" * MIB]}]})

    def ask(method, path, body=None):
        address = "127.0.0.1", server.port
        connection = (
            http.client.HTTPSConnection(*address, timeout=60, context=context)
            if is_tls
            else http.client.HTTPConnection(*address, timeout=60)
        )
        connection.request(method, path, body)
        return finish(connection)

    def new_channel():
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if is_tls:
            return grpc.secure_channel(server.grpc_address, grpc.ssl_channel_credentials(authority), options)
        return grpc.insecure_channel(server.grpc_address, options)

    def call(channel, method):
        try:
            return channel.unary_unary(KSERVE + method)(b"", timeout=60) and "OK"
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"

    def silent(port):
        return socket.create_connection(("127.0.0.1", port))

    def used_channel(_):
        channel = new_channel()
        assert call(channel, "ServerLive") == "OK"
        return channel

    flags = "--echo_model", "--grpc_port", 0, *["--ssl_certfile", path] * is_tls
    limited = "sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh"
    named = f"limit of {OPEN_FILES} open files"
    with Server(None, *flags, prefix=limited) as server:
        for connect, port, count in (
            (silent, server.port, 2 * OPEN_FILES),
            (silent, server.grpc_port, OPEN_FILES),
            (used_channel, None, OPEN_FILES // 4),
        ):
            with ExitStack() as crowd:
                for _ in range(count):
                    crowd.enter_context(connect(port))
                with new_channel() as channel:
                    assert call(channel, "ServerLive") == "OK"
                    refusal = call(channel, "ServerMetadata")
                    assert refusal.startswith("UNAVAILABLE") and named in refusal
                    for _ in range(2):  # A gRPC connection takes three, which may leave these over.
                        crowd.enter_context(silent(server.port))
                    assert ask("GET", "/v2/health/live").status == ask("GET", "/metrics").status == 200
                    refused = ask("POST", "/v2/models/echo/infer", infer)
                    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
                    assert named in refused.json()["error"]
                    crowd.close()
                    wait_until(lambda: call(channel, "ServerMetadata") == "OK")
            wait_until(lambda: ask("POST", "/v2/models/echo/infer", infer).status == 200)
        assert 1 <= server.log.count(named) < 20 and "Traceback" not in server.log


class App:
    """`/endless` streams until its client leaves, and `/whole` hands over a long reply and returns."""

    open_exchanges = 0

    def __init__(self):
        self.left = asyncio.Event()

    async def __call__(self, scope, receive, send):
        exchange = Exchange(scope, receive, send)
        if scope["path"] == "/whole":
            await exchange.start(200, [(b"content-length", b"%d" % (2 * MIB))])
            await exchange.send(bytes(2 * MIB), last=True)
        elif scope["path"] == "/endless":
            await exchange.start(200, [])
            with exchange.on_disconnect(self.left.set):
                while not exchange.client_left:
                    await exchange.send(bytes(4096), last=False)
                    await asyncio.sleep(0)
        elif scope["path"] == "/held":
            with exchange.on_disconnect(self.left.set):
                await self.left.wait()
        else:
            await exchange.reply(b"answer")


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def serving(app, certificate=None):
    """Gives a function that connects. On the way out, checks that the budget has all its bytes back."""
    sockets, idle, writers = listen("127.0.0.1", 0), budget.used, []
    address = sockets[0].getsockname()
    listener = HttpListener(app, sockets, certificate and Tls(certificate[0], certificate[0], None))
    context = certificate and ssl.create_default_context(cadata=certificate[1].decode())

    async def connect(request):
        reader, writer = await asyncio.open_connection(*address, ssl=context)
        writers.append(writer)
        writer.write(request)
        return reader

    try:
        yield connect
        for writer in writers:
            writer.transport.abort()
        await until(lambda: budget.used <= idle)
    finally:
        await listener.close()


@pytest.mark.parametrize("is_tls", [False, True], ids=["plain", "tls"])
def test_a_reply_that_is_not_read_is_dropped_and_a_slow_reader_stays(monkeypatch, certificate, is_tls):
    monkeypatch.setattr(connections, "STALLED_CLIENT_SECONDS", 0.6)

    async def scenario():
        async with serving(app := App(), certificate if is_tls else None) as connect:
            idle = budget.used
            for request in GET % b"endless", GET % b"endless" + GET % b"behind", GET % b"whole":
                app.left.clear()
                await connect(request)
                await until(lambda: budget.used > idle)
                await until(lambda: budget.used <= idle)
                if b"endless" in request:
                    await until(app.left.is_set)
            reader = await connect(GET % b"whole")
            for _ in range(64):
                await reader.readexactly(2 * MIB // 64)
                await asyncio.sleep(0.02)

    uvloop.run(scenario())


@pytest.mark.parametrize(
    "hoard",
    [
        b"GET / HTTP/1.1\r\nA: " + b"a" * 900_000,
        b"GET / HTTP/1.1\r\n" + b"a:\r\n" * 10_000,
        b"GET /held HTTP/1.1\r\nA: %b\r\n\r\n" % (b"a" * 900_000),
        b"GET / HTTP/1.1\r\nA: %b\r\n\r\n" % (b"a" * 900_000),
        b"POST /held HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nA: " + b"a" * 900_000,
        GET % b"held" * 300,
        GET % b"whole",
    ],
    ids=["a long head", "many headers", "being served", "answered", "trailers", "pipelined", "unread"],
)
def test_connections_that_hold_the_most_give_way(monkeypatch, caplog, hoard):
    monkeypatch.setattr(budget, "limit", budget.used + 16 * MIB)
    monkeypatch.setattr(connections, "STALLED_CLIENT_SECONDS", 6)

    async def scenario():
        async with serving(App()) as connect:
            idle = budget.used
            ordinary = await connect(GET % b"held")
            for _ in range(20):
                await connect(hoard)
            assert await (await connect(GET % b"")).readuntil(b"answer")
            await until(lambda: "hold the most" in caplog.text and budget.used - idle < 5 * MIB)
            assert not ordinary.at_eof() and ordinary.exception() is None

    monkeypatch.setattr("tailrace.server.connections._warn", connections.RateLimitedWarning())
    uvloop.run(scenario())
