"""What every protocol does with a POST: read it, run it, and send its output while the client stays."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import cast

import msgspec

from tailrace.errors import TailraceError
from tailrace.protocols.adapters import take_adapter
from tailrace.protocols.http import ClientLeftError, Exchange
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.offload import big_work, grammar_work, image_work, pool_for, prepare_on, run_on
from tailrace.protocols.pieces import PIECE_BYTES, next_piece
from tailrace.service import Generation, ModelManager, ModelService, Reader

KEEP_ALIVE_SECONDS = 15.0

# Signs of a grammar to compile, which can take seconds. The escapes could spell any of the others.
_ESCAPES = (rb"\u005", rb"\u006", rb"\u007")
_GRAMMAR_MARKS = (b'"tools"', b'format"', b'"guided_', b'"structured_outputs"', *_ESCAPES)
# Every protocol's image has a key or a type that begins so. Even a small one can take seconds.
_IMAGE_MARK = b'"image'


class WholeReply(ABC):
    """A checked request, ready to submit, and the encoder of its output."""

    generation: Generation
    reader: Reader

    @property
    @abstractmethod
    def is_heavy(self) -> bool:
        """Whether what is unread is too much to encode on the event loop."""

    @abstractmethod
    def whole(self) -> Iterator[bytes]:
        """The body of an unstreamed reply in parts of any size, once the generation has finished."""


class GeneratedReply(WholeReply):
    """One that can also be streamed."""

    @abstractmethod
    def events(self) -> Iterator[bytes]:
        """The events for whatever is new, which may be nothing, in parts of any size."""

    @abstractmethod
    def error_events(self, error: TailraceError) -> bytes:
        """The end of a stream that has failed."""

    def waiting_events(self) -> bytes:
        """Sent as the stream opens, and now and then until the first token, if the protocol has any."""
        return b""


MakeReply = Callable[[ModelService, str, JsonFields], WholeReply]


async def generate(
    models: ModelManager, make_reply: MakeReply, exchange: Exchange, *, is_heavy: bool = False
) -> None:
    """`is_heavy` is for a route on which a small body can stand for a long prompt."""
    body = await exchange.read_body()
    arrival_time = time.monotonic()
    pool = _pool_for(body, is_heavy, _GRAMMAR_MARKS)
    service, reply = await prepare_on(pool, partial(_accept, models, make_reply, body), len(body))
    del body
    generation = reply.generation
    generation.arrival_time, generation.stays_until_closed = arrival_time, True
    if exchange.submit is None:
        service.submit([generation])
    else:
        exchange.submit(service, generation)
    try:
        with exchange.on_disconnect(partial(service.abort, [generation])):
            if generation.streaming:
                await _send_stream(exchange, cast(GeneratedReply, reply))
            else:
                await _send_whole(exchange, reply)
    finally:
        service.close(generation)


async def answer(
    models: ModelManager,
    make_answer: Callable[[ModelService, JsonFields], object],
    exchange: Exchange,
    *,
    is_heavy: bool = False,
) -> None:
    """For a route that needs the tokenizer but not the engine."""
    body = await exchange.read_body()

    def work() -> bytes:
        fields = JsonFields(body)
        model = models.find(fields.take("model", str))
        take_adapter(model, fields)  # Only checked: an adapter has its base's tokenizer.
        return msgspec.json.encode(make_answer(model.get(), fields))

    await exchange.reply(await prepare_on(_pool_for(body, is_heavy, _ESCAPES), work, len(body)))


def _accept(models: ModelManager, make_reply: MakeReply, body: bytes) -> tuple[ModelService, WholeReply]:
    fields = JsonFields(body)
    model = models.find(fields.take("model", str))
    service, adapter = model.get(), take_adapter(model, fields)
    reply = make_reply(service, model.name, fields)
    reply.generation.adapter = adapter
    return service, reply


async def _send_whole(exchange: Exchange, reply: WholeReply) -> None:
    await reply.reader.wait_async()
    if exchange.client_left:
        raise ClientLeftError
    parts, pool = reply.whole(), big_work if reply.is_heavy else None
    piece = await run_on(pool, partial(next_piece, parts))
    if len(piece) < PIECE_BYTES:
        return await exchange.reply(piece)
    await exchange.start(200, [(b"content-type", b"application/json")])
    await exchange.send(await _send_all_but_the_last(exchange, piece, parts), last=True)


async def _send_stream(exchange: Exchange, reply: GeneratedReply) -> None:
    reader = reply.reader
    await exchange.start_events(reply.error_events)
    # Agents give up on a silent stream, and a queue or a long prompt can take minutes.
    while events := reply.waiting_events():
        await exchange.send(events, last=False)
        if await _has_news_soon(reader):
            break
    while not reader.done:
        await reader.wait_async()
        if exchange.client_left:
            raise ClientLeftError
        parts = reply.events()
        piece = await run_on(big_work, partial(next_piece, parts)) if reply.is_heavy else next_piece(parts)
        if len(piece) >= PIECE_BYTES:
            piece = await _send_all_but_the_last(exchange, piece, parts)
        if piece or reader.done:
            await exchange.send(piece, last=reader.done)


async def _send_all_but_the_last(exchange: Exchange, piece: bytes, parts: Iterator[bytes]) -> bytes:
    """Encodes each piece only once the client has taken the one before. Returns the last."""
    while len(piece) >= PIECE_BYTES:
        await exchange.send(piece, last=False)
        if exchange.client_left:
            raise ClientLeftError
        piece = await run_on(big_work, partial(next_piece, parts))
    return piece


async def _has_news_soon(reader: Reader) -> bool:
    try:
        await asyncio.wait_for(reader.wait_async(), KEEP_ALIVE_SECONDS)
    except TimeoutError:
        return False
    return True


def _pool_for(body: bytes, is_heavy: bool, slow_marks: tuple[bytes, ...]) -> Executor | None:
    if _IMAGE_MARK in body:
        return image_work
    if any(mark in body for mark in slow_marks):
        return grammar_work
    return big_work if is_heavy else pool_for(len(body))
