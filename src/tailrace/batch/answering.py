"""Puts rows through the server's own HTTP handlers, with no socket between."""

import asyncio
from collections.abc import Callable, Iterable

import msgspec

from tailrace.batch.results import Reply
from tailrace.batch.rows import Row
from tailrace.config import ModelSpec
from tailrace.errors import EngineError
from tailrace.protocols.http import Message
from tailrace.server.embedded import EmbeddedServer

_FULL_QUEUE_SECONDS = 0.05
# The engine lets go of a finished row's images a moment after its reply, so one refusal proves nothing.
_TRIES_ALONE = 20


class Answerer:
    def __init__(self, spec: ModelSpec) -> None:
        self._server = EmbeddedServer([spec], is_offline=True)
        # A second batch waits, so that no place in the first stays empty.
        self._width = 2 * spec.args.max_batch_size
        self._posts_begun = self._posts_open = self._rows_answered = 0

    def close(self) -> None:
        self._server.models.shutdown(timeout=0)

    async def answer_all(self, rows: Iterable[Row], on_reply: Callable[[Reply], None]) -> None:
        """Raises if the engine fails: that is no row's fault, and the rows must stay open."""
        waiting = iter(rows)

        async def work() -> None:
            for row in waiting:
                on_reply(await self._answer(row))
                await asyncio.sleep(0)  # A refused row never waits, and a run of them would stall the others.

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(self._width):
                    workers.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _answer(self, row: Row) -> Reply:
        reply = await self._post_until_taken(row)
        self._rows_answered += 1
        if reply.status == 503:
            raise EngineError(msgspec.json.decode(reply.body)["error"]["message"])
        if reply.status == 500:
            self._server.models.check_ready()
        return reply

    async def _post_until_taken(self, row: Row) -> Reply:
        """A 429 is final only for a row that keeps getting it with the server to itself."""
        refusals_alone = 0
        while True:
            answered, was_idle = self._rows_answered, not self._posts_open
            self._posts_begun = number = self._posts_begun + 1
            self._posts_open += 1
            try:
                reply = await self._post(row)
            finally:
                self._posts_open -= 1
            refusals_alone += was_idle and number == self._posts_begun
            if reply.status != 429 or refusals_alone == _TRIES_ALONE:
                return reply
            await asyncio.sleep(_FULL_QUEUE_SECONDS)
            # Refused rows take turns while none is answered, or they could keep each other out for ever.
            while self._posts_open and self._rows_answered == answered:
                await asyncio.sleep(_FULL_QUEUE_SECONDS)

    async def _post(self, row: Row) -> Reply:
        to_receive: list[Message] = [{"type": "http.request", "body": row.body}]
        sent: list[Message] = []

        async def receive() -> Message:
            # After the body, only a client's leaving could come, and this one stays.
            return to_receive.pop() if to_receive else await asyncio.Future[Message]()

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": row.url, "query_string": b"", "headers": []}
        await self._server.app(scope, receive, send)
        start, *pieces = sent
        return Reply(row.key, start["status"], b"".join(piece["body"] for piece in pieces))
