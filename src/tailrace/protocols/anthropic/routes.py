"""`/v1/messages` and its count of tokens."""

from functools import partial

from tailrace.protocols.anthropic.replies import MessageReply
from tailrace.protocols.anthropic.requests import MessageRequest
from tailrace.protocols.handlers import answer, generate
from tailrace.protocols.http import Route
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.turn import count_tokens, field_names
from tailrace.service import ModelManager, ModelService

PATH = "/v1/messages"


def routes(models: ModelManager) -> list[Route]:
    return [
        Route("POST", PATH, partial(generate, models, MessageReply)),
        Route("POST", f"{PATH}/count_tokens", partial(answer, models, _count)),
    ]


def _count(service: ModelService, fields: JsonFields) -> dict[str, int]:
    request = MessageRequest(service, fields)
    with field_names(request.names):
        return {"input_tokens": count_tokens(service, request.chat, request.params)}
