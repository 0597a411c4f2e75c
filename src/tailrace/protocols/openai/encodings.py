"""`/v1/embeddings`, and `/v1/rerank` in the shape that Cohere, Jina and vLLM share."""

import base64
import os
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.ops.interface import Floats
from tailrace.protocols.handlers import WholeReply
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.openai.completions import prompt_items
from tailrace.protocols.pieces import json_pieces
from tailrace.service import EncoderInput, Encodings, ModelService, Reader
from tailrace.types import MAX_COUNT, checked_integer, invalid

MAX_DOCUMENTS = 2048

_INLINE_VALUES = 2**14
_IDS_ARE_MEANT = "set 'add_special_tokens' to true to add those tokens, or to false to leave them out"


class _Reply(WholeReply):
    def __init__(self, service: ModelService, model: str, inputs: list[EncoderInput]) -> None:
        self.generation = self._encodings = Encodings(inputs)
        self.reader = Reader(self.generation)
        self._model = model
        self._values = len(inputs) * service.info.encoding_size

    @property
    def is_heavy(self) -> bool:
        return self._values > _INLINE_VALUES

    def whole(self) -> Iterator[bytes]:
        self.reader.read()  # Raises the error, if there is one.
        tokens = self._encodings.prompt_tokens
        usage: dict[str, Any] = {"prompt_tokens": tokens, "total_tokens": tokens}
        if truncated := self._encodings.truncated_tokens:
            usage["prompt_tokens_details"] = {"truncated_tokens": truncated}
        yield from json_pieces({**self._body(self._encodings.values()), "model": self._model, "usage": usage})

    @abstractmethod
    def _body(self, values: Floats) -> dict[str, Any]: ...


class EmbeddingsReply(_Reply):
    def __init__(self, service: ModelService, model: str, fields: JsonFields) -> None:
        items = prompt_items(fields.require("input"), "input")
        self._format = fields.take("encoding_format", Literal["float", "base64"], "float")
        truncate, dimensions = fields.take("truncate_prompt_tokens"), fields.take("dimensions", int)
        add_special_tokens = fields.take("add_special_tokens", bool)
        fields.take("user", str)
        fields.finish()
        service.check_room(len(items), "input")
        if add_special_tokens is None:
            service.encoder.require_special_tokens(items, "input", _IDS_ARE_MEANT)
        super().__init__(service, model, service.encoder.texts(items, "input", truncate, add_special_tokens))
        if dimensions not in (None, size := service.info.encoding_size):
            raise invalid("dimensions", f"{size}, the size of this model's embeddings", dimensions)

    def _body(self, values: Floats) -> dict[str, Any]:
        rows = (
            base64.b64encode(row.data).decode() if self._format == "base64" else row.tolist()
            for row in values
        )
        data = ({"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows))
        return {"object": "list", "data": data}


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class RerankReply(_Reply):
    def __init__(self, service: ModelService, model: str, fields: JsonFields) -> None:
        query, documents = fields.require("query", str), fields.require("documents", list[str | _Document])
        if not 0 < len(documents) <= MAX_DOCUMENTS:
            message = f"'documents' holds {len(documents)} texts, but must hold 1 to {MAX_DOCUMENTS}."
            raise InvalidRequestError(message, "documents")
        self._texts = [each if isinstance(each, str) else each.text for each in documents]
        self._top_n = checked_integer("top_n", fields.take("top_n", default=0), 0, MAX_COUNT) or None
        self._returns_documents = fields.take("return_documents", bool, True)
        most = checked_integer(
            "max_tokens_per_doc", fields.take("max_tokens_per_doc", default=MAX_COUNT), 1, MAX_COUNT
        )
        truncate = fields.take("truncate_prompt_tokens")
        fields.take("user", str)
        fields.finish()
        service.check_room(len(documents), "documents")
        super().__init__(service, model, service.encoder.pairs(query, self._texts, truncate, most))

    def _body(self, values: Floats) -> dict[str, Any]:
        scores = values[:, 0].tolist()
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self._texts[index]}} if self._returns_documents else {})
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: self._top_n]
        ]
        return {"id": f"rerank-{os.urandom(16).hex()}", "results": results}
