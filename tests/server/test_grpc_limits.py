"""What gRPC clients can make the server hold: large, slow and silent senders, and those that do not read."""

import asyncio
import functools
import gzip
import socket
import struct
import types
from contextlib import asynccontextmanager

import grpc
import pytest
import uvloop
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse

from tailrace.memory import budget
from tailrace.protocols.grpc import MAX_MESSAGE_BYTES
from tailrace.server import connections, grpc_call, grpc_listener
from tailrace.server.access import ApiKey
from tailrace.server.grpc_listener import GrpcListener
from tailrace.server.grpc_relay import CALL_BYTES
from tailrace.server.listen import listen
from tailrace.service import ModelManager

KSERVE = "/inference.GRPCInferenceService/"
INFER, STREAM, LIVE = (KSERVE + name for name in ("ModelInfer", "ModelStreamInfer", "ServerLive"))
MIB = 2**20
DATA, HEADERS, RST_STREAM, SETTINGS, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 8, 9
END_STREAM, END_HEADERS = 1, 4
ENHANCE_YOUR_CALM = 11


def echo(size):
    tensor = {"name": "a", "datatype": "UINT8", "shape": [size]}
    request = ModelInferRequest(model_name="echo", inputs=[tensor], raw_input_contents=[bytes(size)])
    return request.SerializeToString()


def prefix(size, is_compressed=False):
    return struct.pack(">?I", is_compressed, size)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


class Wire:
    """An HTTP/2 client that sends what it is told to, and grants no more of its window unless told to."""

    def __init__(self, reader, writer):
        self.reader, self.writer, self.next_id = reader, writer, 1
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send(SETTINGS, 0, 0)

    def send(self, kind, flags, stream, payload=b""):
        self.writer.write(struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload)

    def open(self, path, data=b"", flags=0, **extra):
        """The headers go in two frames, as long ones do."""
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        fields |= {"content-type": "application/grpc", "te": "trailers"} | extra
        block = b"".join(b"\0%c%b%c%b" % (len(k), k.encode(), len(v), v.encode()) for k, v in fields.items())
        stream, self.next_id = self.next_id, self.next_id + 2
        self.send(HEADERS, 0, stream, block[:7])
        self.send(CONTINUATION, END_HEADERS, stream, block[7:])
        if data or flags:
            self.send(DATA, flags, stream, data)
        return stream

    async def frame(self):
        async with asyncio.timeout(60):
            head, flags, stream = struct.unpack(">IBI", await self.reader.readexactly(9))
            payload = await self.reader.readexactly(head >> 8)
        if head & 255 == SETTINGS and not flags:
            self.send(SETTINGS, 1, 0)
        return head & 255, flags, stream, payload

    async def ending(self, stream):
        """The trailers, in which grpcio spells out its message, or the code of a reset."""
        while True:
            kind, flags, its_stream, payload = await self.frame()
            if its_stream == stream and kind == RST_STREAM:
                return int.from_bytes(payload)
            if its_stream == stream and kind == HEADERS and flags & END_STREAM:
                return payload


class Served:
    def __init__(self, port):
        self.port, self.closers, self.idle = port, [], budget.used

    @property
    def used(self):
        return budget.used - self.idle

    def channel(self):
        options = {"enable_http_proxy": 0, "use_local_subchannel_pool": 1, "max_receive_message_length": -1}
        channel = grpc.aio.insecure_channel(
            f"127.0.0.1:{self.port}", [(f"grpc.{name}", value) for name, value in options.items()]
        )
        self.closers.append(channel.close)
        return channel

    async def wire(self):
        wire = Wire(*await asyncio.open_connection("127.0.0.1", self.port))

        async def close():
            wire.writer.transport.abort()

        self.closers.append(close)
        return wire


@asynccontextmanager
async def serving(limit, key=None):
    """On the way out, checks that every byte has gone back to the budget."""
    models = ModelManager([], lambda: None, has_echo=True)
    models.start()
    sockets = listen("127.0.0.1", 0)
    served, old_limit = Served(sockets[0].getsockname()[1]), budget.limit
    listener = GrpcListener(models, key and ApiKey(key), None, sockets)
    try:
        await until(lambda: [model.state for model in models.served()] == ["ready"])
        budget.limit = served.idle + limit
        yield served
        for close in served.closers:
            await close()
        await until(lambda: served.used <= 0)
    finally:
        await listener.close()
        models.shutdown(1)
        budget.limit = old_limit


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "STALLED_CLIENT_SECONDS", 0.5)


def in_loop(test):
    return functools.wraps(test)(lambda **arguments: uvloop.run(test(**arguments)))


@in_loop
async def test_a_message_is_counted_before_it_arrives():
    async with serving(128 * MIB) as served:
        (await served.wire()).open(INFER, prefix(17 * MIB))
        await until(lambda: served.used > 102 * MIB)
        channel = served.channel()
        infer, stream = channel.unary_unary(INFER), channel.stream_stream(STREAM)()
        refused = infer(echo(2 * MIB))
        assert await refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "memory for requests is in use" in await refused.details()
        assert (await refused.trailing_metadata())["retry-after"] == "1"
        assert await infer(echo(100)) and await channel.unary_unary(LIVE)(b"")
        assert "for one request" in await infer(echo(20 * MIB)).details()

        sending = asyncio.create_task(stream.write(echo(2 * MIB)))
        assert await infer(echo(100)) and not sending.done()
        await served.closers[0]()
        await sending
        reply = ModelStreamInferResponse.FromString(await stream.read())
        assert reply.infer_response.raw_output_contents == [bytes(2 * MIB)]
        stream.cancel()
        del stream, sending, refused  # Or the client keeps its connection.


@in_loop
async def test_the_longest_message_fits_in_a_small_containers_budget():
    size = MAX_MESSAGE_BYTES - 200
    async with serving(300 * 10**6) as served:
        reply = await served.channel().unary_unary(INFER)(echo(size))
        assert len(ModelInferResponse.FromString(reply).raw_output_contents[0]) == size


@pytest.mark.parametrize("path", [INFER, STREAM, LIVE])
@pytest.mark.parametrize("begun", [b"", b"\0\0", prefix(100) + b"a", prefix(70_000) + b"a"], ids=len)
@in_loop
async def test_unfinished_calls_keep_no_small_one_out(path, begun):
    async with serving(16 * MIB) as served:
        channel = served.channel()
        for _ in range(4):
            wire = await served.wire()
            for _ in range(250):
                wire.open(path, begun)
            await until(lambda: served.used > MIB)
            assert await channel.unary_unary(LIVE)(b"")
            assert served.used <= 16 * MIB
        assert await channel.unary_unary(INFER)(echo(100))


@in_loop
async def test_only_probes_are_read_without_the_key_and_they_need_no_budget():
    async with serving(64 * MIB, key="k") as served:
        wire = await served.wire()
        assert b"API key" in await wire.ending(wire.open(INFER, prefix(MIB)))
        assert b"at most 16384 bytes" in await wire.ending(wire.open(LIVE, prefix(MIB)))
        with budget.reserve() as everything:
            everything.resize(budget.limit, force=True)
            assert await served.channel().unary_unary(LIVE)(b"")


@in_loop
async def test_a_listener_can_be_closed_before_it_has_started():
    sockets = listen("127.0.0.1", 0)
    listener = GrpcListener(ModelManager([], lambda: None), None, None, sockets)
    await listener.close()
    assert listener.task.done() and sockets[0].fileno() == -1


@pytest.mark.parametrize("key", ["k", "wrong"])
@in_loop
async def test_a_call_that_skips_the_relay_learns_nothing_about_the_key(monkeypatch, key):
    addresses, bind = [], grpc_listener._listen_privately
    monkeypatch.setattr(
        grpc_listener, "_listen_privately", lambda server: addresses.append(bind(server)) or addresses[0]
    )
    async with serving(64 * MIB, key="k"):
        private = socket.socket(socket.AF_UNIX)
        private.connect(addresses[0])
        wire = Wire(*await asyncio.open_unix_connection(sock=private))
        ending = await wire.ending(wire.open(INFER, prefix(0), END_STREAM, **{"x-api-key": key}))
        wire.writer.transport.abort()
    assert b"did not come through the server's port" in ending


@in_loop
async def test_a_call_that_stops_sending_times_out_and_an_idle_stream_does_not(impatient):
    async with serving(64 * MIB) as served:
        idle, wire = served.channel().stream_stream(STREAM)(), await served.wire()
        for path, begun in (INFER, b""), (LIVE, b"\0"), (STREAM, prefix(9) + b"a"):
            assert b"did not arrive in 0.5 s" in await wire.ending(wire.open(path, begun))
        for path in INFER, STREAM:
            ending = asyncio.create_task(wire.ending(stream := wire.open(path, prefix(MIB))))
            while not ending.done():
                wire.send(DATA, 0, stream, b"a")
                await asyncio.sleep(0.05)
            assert b"of the message arrived in 0.5 s" in ending.result()
        await idle.write(echo(10))
        assert not ModelStreamInferResponse.FromString(await idle.read()).error_message
        idle.cancel()
        del idle  # Or the client keeps its connection.


@in_loop
async def test_a_slow_sender_that_makes_progress_is_served(impatient, monkeypatch):
    monkeypatch.setattr(grpc_call, "LEAST_PROGRESS_BYTES", 100)
    async with serving(64 * MIB) as served:
        wire, message = await served.wire(), echo(70_000)
        stream = wire.open(INFER, prefix(len(message)))
        for start in range(0, len(message), 2000):
            wire.send(DATA, 0, stream, message[start : start + 2000])
            await asyncio.sleep(0.03)
        while (frame := await wire.frame())[0] != DATA:
            assert frame[0] != RST_STREAM


def compressed_call(wire, path, message):
    data = gzip.compress(message)
    stream = wire.open(path, prefix(len(data), True), **{"grpc-encoding": "gzip"})
    for start in range(0, len(data), 2**14):
        wire.send(DATA, 0, stream, data[start : start + 2**14])
    return stream


@pytest.mark.parametrize("path", [INFER, STREAM])
@in_loop
async def test_a_call_whose_reply_is_not_read_is_reset_and_a_slow_reader_stays(impatient, path):
    async with serving(128 * MIB) as served:
        wire = await served.wire()
        wire.send(WINDOW_UPDATE, 0, 0, (2**30).to_bytes(4))
        assert await wire.ending(compressed_call(wire, path, echo(MIB))) == ENHANCE_YOUR_CALM
        await until(lambda: served.used < MIB)

        stream, received = compressed_call(wire, path, echo(100_000)), 0
        while received < 100_000:
            kind, _, its_stream, payload = await wire.frame()
            assert (kind, its_stream) != (RST_STREAM, stream)
            if kind == DATA and (received := received + len(payload)) >= 2**16 - 1:
                await asyncio.sleep(0.03)
                wire.send(WINDOW_UPDATE, 0, stream, (1000).to_bytes(4))


@in_loop
async def test_compressed_messages_are_read_within_the_limits():
    async with serving(250 * 10**6) as served:
        infer = served.channel().unary_unary(INFER)
        for compression in grpc.Compression.Gzip, grpc.Compression.Deflate:
            reply = ModelInferResponse.FromString(await infer(echo(MIB), compression=compression))
            assert reply.raw_output_contents == [bytes(MIB)]
        wire = await served.wire()
        assert b"Once decompressed" in await wire.ending(compressed_call(wire, LIVE, bytes(MIB)))
        too_long = bytes(MAX_MESSAGE_BYTES + 1)
        assert b"Once decompressed" in await wire.ending(compressed_call(wire, INFER, too_long))


@in_loop
async def test_frames_may_be_split_anywhere():
    async with serving(64 * MIB) as served:
        wire, sent = await served.wire(), bytearray()
        writer, wire.writer = wire.writer, types.SimpleNamespace(write=sent.extend)
        wire.open(INFER, prefix(len(echo(9))) + echo(9), END_STREAM)
        wire.writer = writer
        for byte in sent:
            writer.write(bytes([byte]))
            await asyncio.sleep(0.001)
        while (frame := await wire.frame())[0] != DATA:
            pass
        assert ModelInferResponse.FromString(frame[3][5:]).raw_output_contents == [bytes(9)]


@in_loop
async def test_a_probe_does_not_wait_behind_other_connections_calls():
    async with serving(1024 * MIB) as served:
        for _ in range(100):
            (await served.wire()).send(HEADERS, 0, 1, b"\0")
        crowded = await served.wire()
        for _ in range(2000):
            crowded.open(LIVE)
        await until(lambda: served.used > 5 * MIB)
        assert await served.channel().unary_unary(LIVE)(b"", timeout=60)
        assert served.used < 1000 * CALL_BYTES
