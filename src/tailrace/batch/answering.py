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


class Answerer:
    def __init__(self, spec: ModelSpec) -> None:
        self._server = EmbeddedServer([spec], is_offline=True)
        # A second batch waits, so that no place in the first stays empty.
        self._width = 2 * spec.args.max_batch_size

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
        while (reply := await self._post(row)).status == 429:
            await asyncio.sleep(_FULL_QUEUE_SECONDS)
        if reply.status == 503:
            raise EngineError(msgspec.json.decode(reply.body)["error"]["message"])
        if reply.status == 500:
            self._server.models.check_ready()
        return reply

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
