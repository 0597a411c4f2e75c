"""The routes, and the handlers of those about the models."""

from functools import partial
from typing import Any

from tailrace.protocols.handlers import answer, generate
from tailrace.protocols.http import Exchange, Route
from tailrace.protocols.openai.chat import ChatReply
from tailrace.protocols.openai.completions import CompletionReply
from tailrace.protocols.openai.encodings import EmbeddingsReply, RerankReply
from tailrace.protocols.openai.responses import ResponsesApi
from tailrace.protocols.openai.tokens import detokenize, tokenize
from tailrace.service import ModelManager, ServedAdapter, ServedModel


class OpenAiApi:
    def __init__(self, models: ModelManager) -> None:
        self._models = models
        self.routes = [
            Route("POST", "/v1/chat/completions", partial(generate, models, ChatReply)),
            Route("POST", "/v1/completions", partial(generate, models, CompletionReply)),
            Route("POST", "/v1/embeddings", partial(generate, models, EmbeddingsReply)),
            Route("POST", "(/v1|/v2)?/rerank", partial(generate, models, RerankReply)),
            Route("GET", "/v1/models", self._list_models),
            Route("GET", "/v1/models/(?P<name>.+)", self._show_model),
            Route("POST", "/tokenize", partial(answer, models, tokenize)),
            Route("POST", "/detokenize", partial(answer, models, detokenize)),
            *ResponsesApi(models).routes,
        ]

    async def _list_models(self, exchange: Exchange) -> None:
        await exchange.reply_json({"object": "list", "data": list(map(_model_card, self._models.served()))})

    async def _show_model(self, exchange: Exchange) -> None:
        await exchange.reply_json(_model_card(self._models.find(exchange.path_params["name"])))


def _model_card(model: ServedModel) -> dict[str, Any]:
    base = model.base if isinstance(model, ServedAdapter) else None
    service = (base or model).service
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "tailrace",
        "max_model_len": service and service.info.max_seq_len,
    } | ({"parent": base.name} if base else {})
