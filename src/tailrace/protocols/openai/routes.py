"""The handlers: read a request, run it, and send its output while the client stays."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tailrace.protocols.http import ClientLeftError, Exchange, Route
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.openai.chat import ChatReply
from tailrace.protocols.openai.completions import CompletionReply
from tailrace.protocols.openai.replies import Reply
from tailrace.service import ModelManager, ModelService

# Work up to these sizes takes a few milliseconds at most. Beyond them, it leaves the event loop.
_INLINE_BODY_BYTES = 4096
_INLINE_SCORES = 128
# Not the loop's own pool, where /metrics and the shutdown would queue behind big prompts.
_heavy_work = ThreadPoolExecutor(4, "tailrace-text")

Result = TypeVar("Result")
MakeReply = Callable[[ModelService, str, JsonFields], Reply]


class OpenAiApi:
    def __init__(self, models: ModelManager) -> None:
        self._models = models
        self.routes = [
            Route("POST", "/v1/chat/completions", partial(self._generate, ChatReply)),
            Route("POST", "/v1/completions", partial(self._generate, CompletionReply)),
            Route("GET", "/v1/models", self._list_models),
            Route("GET", "/v1/models/(?P<name>.+)", self._show_model),
        ]

    async def _generate(self, make_reply: MakeReply, exchange: Exchange) -> None:
        body = await exchange.read_body()
        arrival_time = time.monotonic()
        service, reply = await _run(partial(self._accept, make_reply, body), len(body) > _INLINE_BODY_BYTES)
        del body
        generation = reply.generation
        generation.arrival_time = arrival_time
        service.submit([generation])
        try:
            with exchange.on_disconnect(partial(service.abort, [generation])):
                await (_send_stream if generation.streaming else _send_whole)(exchange, reply)
        finally:
            if not generation.finished:
                service.abort([generation])

    def _accept(self, make_reply: MakeReply, body: bytes) -> tuple[ModelService, Reply]:
        fields = JsonFields(body)
        service = self._models.get(fields.take("model", str))
        return service, make_reply(service, self._models.name, fields)

    async def _list_models(self, exchange: Exchange) -> None:
        await exchange.reply_json({"object": "list", "data": [self._model_card()]})

    async def _show_model(self, exchange: Exchange) -> None:
        self._models.check_name(exchange.path_params["name"])
        await exchange.reply_json(self._model_card())

    def _model_card(self) -> dict[str, Any]:
        models = self._models
        return {
            "id": models.name,
            "object": "model",
            "created": models.created,
            "owned_by": "tailrace",
            "max_model_len": models.service and models.service.info.max_seq_len,
        }


async def _send_whole(exchange: Exchange, reply: Reply) -> None:
    await reply.reader.wait_async()
    if exchange.client_left:
        raise ClientLeftError
    await exchange.reply(await _run(reply.whole, reply.reader.unread_scores > _INLINE_SCORES))


async def _send_stream(exchange: Exchange, reply: Reply) -> None:
    reader = reply.reader
    await exchange.start_events()
    while not reader.done:
        await reader.wait_async()
        if events := await _run(reply.events, reader.unread_scores > _INLINE_SCORES):
            await exchange.send_events(events, last=reader.done)


async def _run(work: Callable[[], Result], is_heavy: bool) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_heavy_work, work) if is_heavy else work()
