"""What every protocol does with a POST: read it, run it, and send its output while the client stays."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import TypeVar, cast

import msgspec

from tailrace.errors import TailraceError
from tailrace.protocols.http import ClientLeftError, Exchange
from tailrace.protocols.json_fields import JsonFields
from tailrace.service import Generation, ModelManager, ModelService, Reader

KEEP_ALIVE_SECONDS = 15.0

# A body up to this size takes a few milliseconds at most. A larger one leaves the event loop.
_INLINE_BODY_BYTES = 4096
# Signs of a grammar to compile, which can take seconds. The escapes could spell any of the others.
_GRAMMAR_MARKS = (
    b'"tools"',
    b'format"',
    b'"guided_',
    b'"structured_outputs"',
    rb"\u005",
    rb"\u006",
    rb"\u007",
)
# Not the loop's own pool, where /metrics and the shutdown would queue behind big prompts.
_text_work = ThreadPoolExecutor(4, "tailrace-text")
# Apart, so that slow grammars hold up neither plain prompts nor the streams under way.
_grammar_work = ThreadPoolExecutor(4, "tailrace-grammar")

Result = TypeVar("Result")


class WholeReply(ABC):
    """A checked request, ready to submit, and the encoder of its output."""

    generation: Generation
    reader: Reader

    @property
    @abstractmethod
    def is_heavy(self) -> bool:
        """Whether what is unread is too much to encode on the event loop."""

    @abstractmethod
    def whole(self) -> bytes:
        """The body of an unstreamed reply, once the generation has finished."""


class GeneratedReply(WholeReply):
    """One that can also be streamed."""

    @abstractmethod
    def events(self) -> bytes:
        """The events for whatever is new, which may be nothing."""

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
    pool = _grammar_work if any(mark in body for mark in _GRAMMAR_MARKS) else _pool_for(body, is_heavy)
    service, reply = await _run(partial(_accept, models, make_reply, body), pool)
    del body
    generation = reply.generation
    generation.arrival_time = arrival_time
    service.submit([generation])
    try:
        with exchange.on_disconnect(partial(service.abort, [generation])):
            if generation.streaming:
                await _send_stream(exchange, cast(GeneratedReply, reply))
            else:
                await _send_whole(exchange, reply)
    finally:
        if not generation.finished:
            service.abort([generation])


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
        return msgspec.json.encode(make_answer(models.get(fields.take("model", str)), fields))

    await exchange.reply(await _run(work, _pool_for(body, is_heavy)))


def _accept(models: ModelManager, make_reply: MakeReply, body: bytes) -> tuple[ModelService, WholeReply]:
    fields = JsonFields(body)
    model = models.find(fields.take("model", str))
    service = model.get()
    return service, make_reply(service, model.name, fields)


async def _send_whole(exchange: Exchange, reply: WholeReply) -> None:
    await reply.reader.wait_async()
    if exchange.client_left:
        raise ClientLeftError
    await exchange.reply(await _run(reply.whole, _text_work if reply.is_heavy else None))


async def _send_stream(exchange: Exchange, reply: GeneratedReply) -> None:
    reader = reply.reader
    await exchange.start_events(reply.error_events)
    # Agents give up on a silent stream, and a queue or a long prompt can take minutes.
    while events := reply.waiting_events():
        await exchange.send_events(events, last=False)
        if await _has_news_soon(reader):
            break
    while not reader.done:
        await reader.wait_async()
        if exchange.client_left:
            raise ClientLeftError
        if events := await _run(reply.events, _text_work if reply.is_heavy else None):
            await exchange.send_events(events, last=reader.done)


async def _has_news_soon(reader: Reader) -> bool:
    try:
        await asyncio.wait_for(reader.wait_async(), KEEP_ALIVE_SECONDS)
    except TimeoutError:
        return False
    return True


def _pool_for(body: bytes, is_heavy: bool) -> Executor | None:
    return _text_work if is_heavy or len(body) > _INLINE_BODY_BYTES else None


async def _run(work: Callable[[], Result], pool: Executor | None) -> Result:
    return work() if pool is None else await asyncio.get_running_loop().run_in_executor(pool, work)
