"""`/v1/responses`, and the routes of the responses that are stored."""

from functools import partial
from urllib.parse import parse_qsl

from tailrace.memory import budget
from tailrace.protocols.handlers import answer, generate
from tailrace.protocols.http import Exchange, HttpError, Route
from tailrace.protocols.openai.responses.replies import ResponseReply
from tailrace.protocols.openai.responses.requests import ResponsesRequest, ResponseTurn
from tailrace.protocols.openai.responses.store import ResponseStore, Stored, not_stored
from tailrace.protocols.schemas import Json
from tailrace.protocols.turn import count_tokens, field_names
from tailrace.service import ModelManager, ModelService
from tailrace.types import require_neutral

_ONE_RESPONSE = "/v1/responses/(?P<id>resp_[^/]*)"


class ResponsesApi:
    def __init__(self, models: ModelManager) -> None:
        self._store = ResponseStore()
        make_reply = partial(ResponseReply, self._store)
        self.routes = [
            Route("POST", "/v1/responses", partial(generate, models, ResponsesRequest, make_reply)),
            Route(
                "POST", "/v1/responses/input_tokens", partial(answer, models, ResponsesRequest, self._count)
            ),
            Route("GET", _ONE_RESPONSE, self._show),
            Route("DELETE", _ONE_RESPONSE, self._delete),
        ]

    def _count(self, service: ModelService, request: ResponsesRequest) -> Json:
        with budget.reserve() as memory:
            turn = ResponseTurn(service, request, self._store, memory)
            with field_names(turn.names):
                count = count_tokens(service, turn.chat, turn.params)
        return {"object": "response.input_tokens", "input_tokens": count}

    async def _show(self, exchange: Exchange) -> None:
        for name, value in parse_qsl(exchange.query.decode("latin-1")):
            require_neutral(name[:100], value, "false")
        response_id = exchange.path_params["id"]
        await exchange.reply(_found(response_id, self._store.get(response_id)).response)

    async def _delete(self, exchange: Exchange) -> None:
        response_id = exchange.path_params["id"]
        _found(response_id, self._store.pop(response_id))
        await exchange.reply_json({"id": response_id, "object": "response", "deleted": True})


def _found(response_id: str, entry: Stored | None) -> Stored:
    if entry is None:
        raise HttpError(404, "not_found", f"Response {not_stored(response_id)}")
    return entry
