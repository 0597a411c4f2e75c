"""The OpenAPI document of the routes that take JSON, made from the Structs that check their bodies.

It is imported by the first request for `/openapi.json`, because it needs the schemas of every protocol.
"""

import re
from collections.abc import Iterator
from functools import cache

import msgspec

from tailrace.protocols.anthropic.requests import MessagesRequest
from tailrace.protocols.kserve.request import EmbedParameters, RerankParameters, TextParameters
from tailrace.protocols.kserve.rest_bodies import GenerateBody, IndexBody, InferBody, RepositoryBody
from tailrace.protocols.openai.chat import ChatCompletionRequest
from tailrace.protocols.openai.completions import CompletionRequest
from tailrace.protocols.openai.encodings import EmbeddingsRequest, RerankRequest
from tailrace.protocols.openai.responses.items import ItemReference, MessageItem
from tailrace.protocols.openai.responses.requests import ResponsesRequest
from tailrace.protocols.openai.tokens import DetokenizeRequest, TokenizeRequest
from tailrace.protocols.schemas import Extensible, Json, Schema
from tailrace.version import __version__

_BODIES: dict[str, type[Schema]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/responses/input_tokens": ResponsesRequest,
    "/v1/messages": MessagesRequest,
    "/v1/messages/count_tokens": MessagesRequest,
    "/v1/embeddings": EmbeddingsRequest,
    "/v1/rerank": RerankRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
    "/v2/models/{name}/infer": InferBody,
    "/v2/models/{name}/generate": GenerateBody,
    "/v2/models/{name}/generate_stream": GenerateBody,
    "/v2/repository/index": IndexBody,
    "/v2/repository/models/{name}/load": RepositoryBody,
    "/v2/repository/models/{name}/unload": RepositoryBody,
}
_KSERVE_PARAMETERS = (TextParameters, EmbedParameters, RerankParameters)
_NULL = {"type": "null"}


@cache
def document() -> bytes:
    references, components = msgspec.json.schema_components(
        [*_BODIES.values(), *_KSERVE_PARAMETERS], ref_template="#/components/schemas/{name}"
    )
    for component in components.values():
        _allow_nulls(component)
    for name in components.keys() & {GenerateBody.__name__, *_names_under(Extensible)}:
        components[name]["additionalProperties"] = True
    for item in MessageItem, ItemReference:  # Their `type` may be left out.
        components[item.__name__]["required"].remove("type")
    _drop_discriminators(components)
    return msgspec.json.encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "Tailrace", "version": __version__},
            "paths": {path: _path_item(path, body) for path, body in zip(_BODIES, references, strict=False)},
            "components": {"schemas": components},
        }
    )


def _names_under(schema: type[Schema]) -> Iterator[str]:
    """msgspec puts the module before the name of a class if another has the same name."""
    for each in schema.__subclasses__():
        yield from (each.__name__, f"{each.__module__}.{each.__name__}")
        yield from _names_under(each)


def _path_item(path: str, body: Json) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", path)
    ]
    operation = {
        "parameters": parameters,
        "requestBody": {
            "required": not path.startswith("/v2/repository/"),
            "content": {"application/json": {"schema": body}},
        },
        "responses": {
            "200": {"description": "The reply, in the protocol's own format."},
            "400": {"description": "The request is invalid. The error names the field at fault."},
        },
    }
    return {"post": operation}


def _allow_nulls(component: Json) -> None:
    """Null means absent, so it is allowed for every optional field and every unknown one."""
    component["additionalProperties"] = _NULL
    for name, field in component["properties"].items():
        if name in component["required"]:
            continue
        if "anyOf" in field:
            field["anyOf"] += [] if _NULL in field["anyOf"] else [_NULL]
        elif not field.keys() <= {"default"} and None not in field.get("enum", ()):
            component["properties"][name] = {"anyOf": [field, _NULL]}


def _drop_discriminators(node: object) -> None:
    """OpenAPI allows one only where every alternative is an object with the tag, and ours are not."""
    if isinstance(node, dict):
        node.pop("discriminator", None)
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _drop_discriminators(child)
