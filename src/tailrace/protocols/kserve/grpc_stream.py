"""ModelStreamInfer: many requests at once on one stream."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc

from tailrace.protocols.faults import as_told
from tailrace.protocols.grpc import MAX_MESSAGE_BYTES, Context, Received
from tailrace.protocols.grpc_turns import WriteTurns
from tailrace.protocols.kserve.grpc_messages import ResponseEncoder, error_response, read_request
from tailrace.protocols.kserve.inference import start_run
from tailrace.protocols.kserve.request import MAX_ID_LENGTH
from tailrace.protocols.offload import pool_for, run_on
from tailrace.service import ModelManager

# At either limit the stream is not read, and gRPC's flow control holds the client back.
MAX_OPEN_REQUESTS = 256
MAX_OPEN_BYTES = MAX_MESSAGE_BYTES


class InferStream:
    def __init__(self, models: ModelManager, turns: WriteTurns, context: Context) -> None:
        self._models = models
        self._turns = turns
        self._context = context
        self._writing = asyncio.Lock()  # gRPC takes one write at a time.
        self._open_requests = 0
        self._open_bytes = 0
        self._one_has_ended = asyncio.Event()

    @property
    def is_busy(self) -> bool:
        return self._open_requests > 0

    async def serve(self, messages: AsyncIterator[Received]) -> None:
        """Returns once the client has sent its last request and all are answered."""
        try:
            async with asyncio.TaskGroup() as tasks:
                async for received in messages:
                    self._open_requests += 1
                    self._open_bytes += received.size
                    task = tasks.create_task(self._answer(received.message, received.size))
                    task.add_done_callback(received.release)
                    while self._open_requests >= MAX_OPEN_REQUESTS or self._open_bytes >= MAX_OPEN_BYTES:
                        self._one_has_ended.clear()
                        await self._one_has_ended.wait()
        except ExceptionGroup as group:  # The listener goes by the kind of error.
            raise group.exceptions[0] from None

    async def _answer(self, message: Any, size: int) -> None:
        try:
            if (problem := await self._try(message, size)) is not None:
                async with self._writing:
                    await self._context.write(error_response(message.id[:MAX_ID_LENGTH], problem))
        finally:
            self._open_requests -= 1
            self._open_bytes -= size
            self._one_has_ended.set()

    async def _try(self, message: Any, size: int) -> str | None:
        """What went wrong, if the fault is this request's and not the stream's."""
        try:
            await self._send_responses(message, size)
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise
        except Exception as error:
            return str(as_told(error))
        return None

    async def _send_responses(self, message: Any, size: int) -> None:
        run = await start_run(self._models, partial(read_request, message, "if_asked"), size, copies=0)
        try:
            encoder = ResponseEncoder(run, is_raw=bool(message.raw_input_contents), is_in_stream=True)
            writing, write, pool = self._writing, self._context.write, pool_for(run.size)
            while True:
                await run.wait()
                whole = None if run.is_streaming else await run_on(pool, encoder.next_response)
                async with writing:
                    await (turn := self._turns.ask())
                    # Read only once it is our turn, so that a slow client gets fewer and longer responses.
                    if response := whole or encoder.next_response():
                        await write(response)
                    self._turns.end(turn)
                if run.is_done:
                    return
        finally:
            run.stop()
