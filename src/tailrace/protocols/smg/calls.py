"""The calls that use the engine, and Abort, which ends them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from smg_grpc_proto.generated import trtllm_service_pb2 as proto

from tailrace.errors import InvalidRequestError, UnavailableError
from tailrace.protocols.grpc import Context
from tailrace.protocols.grpc_turns import WriteTurns
from tailrace.protocols.offload import big_work, grammar_work, image_work, run_on
from tailrace.protocols.smg.replies import Replies
from tailrace.protocols.smg.requests import ADD_SPECIAL_TOKENS, arrival_time, encodings_of, generation_of
from tailrace.protocols.smg.served import embedding_model, first_model
from tailrace.service import Generation, ModelManager, ModelService, Reader

# Every chunk repeats the id.
MAX_ID_LENGTH = 1024

# Up to these, the work takes about a millisecond. More leaves the event loop.
_INLINE_REQUEST_BYTES = 16384
_INLINE_SCORES = 64


class _Call:
    """Can be aborted before it has a generation, as while its grammar compiles."""

    def __init__(self, service: ModelService) -> None:
        self.service = service
        self.is_aborted = False
        self._generation: Generation | None = None

    def submit(self, generation: Generation) -> Reader:
        generation.stays_until_closed = True
        self.service.submit([generation])
        self._generation = generation
        if self.is_aborted:
            self.abort()
        return Reader(generation)

    def abort(self) -> None:
        self.is_aborted = True
        if self._generation is not None and not self._generation.finished:
            self.service.abort([self._generation])

    def close(self) -> None:
        if self._generation is not None:
            self.service.close(self._generation)


class Calls:
    def __init__(self, models: ModelManager, turns: WriteTurns) -> None:
        self._models = models
        self._turns = turns
        # Clients choose the ids, and the gateway repeats one when it retries.
        self._open: dict[str, set[_Call]] = {}

    async def generate(self, message: proto.GenerateRequest, context: Context) -> None:
        arrived, service = arrival_time(message), first_model(self._models)
        pool = big_work if message.ByteSize() > _INLINE_REQUEST_BYTES else None
        if message.HasField("guided_decoding"):
            pool = grammar_work
        if message.multimodal_input.image_data:
            pool = image_work
        with self._opened(message.request_id, service) as call:
            generation = await run_on(pool, partial(generation_of, service, message))
            generation.arrival_time = arrived
            await _send(call.submit(generation), Replies(message, generation), self._turns, context)

    async def embed(self, message: proto.EmbedRequest, context: Context) -> proto.EmbedResponse:
        service = embedding_model(self._models)
        add_special_tokens = context.metadata(ADD_SPECIAL_TOKENS)
        pool = big_work if message.ByteSize() > _INLINE_REQUEST_BYTES else None
        with self._opened(message.request_id, service) as call:
            encodings = await run_on(pool, partial(encodings_of, service, message, add_special_tokens))
            reader = call.submit(encodings)
            await reader.wait_async()
            if reader.read()[0].finish_reason == "cancelled":
                raise UnavailableError("The request was aborted.")
        return proto.EmbedResponse(
            request_id=message.request_id,
            embedding=encodings.values()[0].tolist(),
            prompt_tokens=encodings.prompt_tokens,
        )

    async def abort(self, message: proto.AbortRequest, context: Context) -> proto.AbortResponse:
        if not message.request_id or message.request_id not in self._open:
            return proto.AbortResponse(success=False, message="No open request has this id.")
        for call in self._open[message.request_id]:
            call.abort()
        return proto.AbortResponse(success=True, message="Aborted.")

    @contextmanager
    def _opened(self, request_id: str, service: ModelService) -> Iterator[_Call]:
        if len(request_id) > MAX_ID_LENGTH:
            message = f"'request_id' has {len(request_id)} characters; the limit is {MAX_ID_LENGTH}."
            raise InvalidRequestError(message, "request_id")
        calls = self._open.setdefault(request_id, set())
        calls.add(call := _Call(service))
        try:
            yield call
        finally:
            calls.remove(call)
            if not calls:
                del self._open[request_id]
            call.close()


async def _send(reader: Reader, replies: Replies, turns: WriteTurns, context: Context) -> None:
    """Unstreamed choices go in order, since the gateway numbers them as they arrive."""
    streaming, write = reader.generation.streaming, context.write
    while not reader.done:
        await reader.wait_async()
        await (turn := turns.ask())
        for delta in reader.read():
            if streaming:
                is_heavy = len(delta.scores) > _INLINE_SCORES
                chunk = (
                    await run_on(big_work, partial(replies.chunk, delta))
                    if is_heavy
                    else replies.chunk(delta)
                )
                if chunk is not None:
                    await write(chunk)
            if delta.finish_reason is not None:
                choice = delta.choice
                is_heavy = len(choice.scores) + len(choice.prompt_scores or ()) > _INLINE_SCORES
                await write(await run_on(big_work if is_heavy else None, partial(replies.complete, choice)))
        turns.end(turn)
