"""`/v1/messages` and its count of tokens."""

from functools import partial

from tailrace.protocols.anthropic.replies import MessageReply
from tailrace.protocols.anthropic.requests import MessagesRequest, MessageTurn
from tailrace.protocols.handlers import answer, generate
from tailrace.protocols.http import Route
from tailrace.protocols.turn import count_tokens, field_names
from tailrace.service import ModelManager, ModelService

PATH = "/v1/messages"


def routes(models: ModelManager) -> list[Route]:
    return [
        Route("POST", PATH, partial(generate, models, MessagesRequest, MessageReply)),
        Route("POST", f"{PATH}/count_tokens", partial(answer, models, MessagesRequest, _count)),
    ]


def _count(service: ModelService, request: MessagesRequest) -> dict[str, int]:
    turn = MessageTurn(service, request)
    with field_names(turn.names):
        return {"input_tokens": count_tokens(service, turn.chat, turn.params)}
