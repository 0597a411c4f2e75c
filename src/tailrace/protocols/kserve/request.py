"""An inference request, whichever transport brought it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.kserve.tensors import Tensor
from tailrace.protocols.sampling import SamplingRequest
from tailrace.protocols.schemas import (
    AnySchema,
    OnUnknown,
    Schema,
    Unchecked,
    between,
    check_structure,
    container_fields,
    convert,
    unsupported,
)
from tailrace.types import MAX_COUNT, invalid

MAX_ID_LENGTH = 1024
MAX_ITEMS = 1024

Streaming = Literal["refused", "if_asked", "by_default"]

# More than any list of stop strings within their limits takes, even with every character escaped.
_LONGEST_STOP_LIST = 2**20


class TextParameters(SamplingRequest):
    """The parameters of a model that generates text."""

    detokenize: Unchecked[bool] = None
    model: Annotated[Any, unsupported()] = None  # The call itself names the model.
    # No output could carry what these ask for.
    logprobs: Annotated[Any, unsupported()] = None
    prompt_logprobs: Annotated[Any, unsupported()] = None
    suffix: Annotated[Any, unsupported("")] = None


class EmbedParameters(Schema):
    """The parameters of an embedding model."""

    truncate_prompt_tokens: Unchecked[int] = None


class RerankParameters(EmbedParameters):
    """The parameters of a reranker."""

    max_tokens_per_doc: Annotated[int, between(1)] = MAX_COUNT


class InferRequest(NamedTuple):
    model_name: str
    model_version: str
    id: str
    parameters: dict[str, Any]
    """Without those that only concern the transport."""
    inputs: dict[str, Tensor]
    outputs: list[str]
    """Empty for the model's usual ones."""
    streaming: Streaming
    """What the call that brought it can do."""


def check_counts(**counts: int) -> None:
    """For a transport to call before it reads the items."""
    for name, count in counts.items():
        if count > MAX_ITEMS:
            raise InvalidRequestError(f"The request has {count} {name}; the limit is {MAX_ITEMS}.", name)


def read_parameters(
    parameters: Mapping[str, Any], schema: type[AnySchema], on_unknown: OnUnknown = None
) -> AnySchema:
    """gRPC's parameters are scalars, so a list or an object may come as a string of JSON."""
    values = {name: _scalar(name, value) for name, value in parameters.items()}
    containers = container_fields(schema)
    texts = {name: value for name, value in values.items() if name in containers and isinstance(value, str)}
    # The limits on a body's structure hold for all of these together, before any of them is built.
    check_structure(f"[{','.join(texts.values())}]".encode())
    return convert(
        values | {name: parse_json(name, text) for name, text in texts.items()}, schema, on_unknown
    )


def parse_json(name: str, text: str) -> Any:
    data = text.encode()
    check_structure(data)
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError as error:
        raise InvalidRequestError(f"'{name}' is a string, so it must hold JSON: {error}.", name) from None


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid(name[:100], "a finite number", value)
    if name == "stop" and isinstance(value, str) and len(value) <= _LONGEST_STOP_LIST:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value, type=list[str])
    return value
