"""An inference request, whichever transport brought it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.json_fields import JsonFields, check_structure
from tailrace.protocols.kserve.tensors import Tensor
from tailrace.types import invalid

MAX_ID_LENGTH = 1024
MAX_ITEMS = 1024

Streaming = Literal["refused", "if_asked", "by_default"]

# More than any list of stop strings within their limits takes, even with every character escaped.
_LONGEST_STOP_LIST = 2**20
_NEVER_STRINGS = frozenset(
    {
        "stop_token_ids",
        "logit_bias",
        "guided_choice",
        "structured_outputs",
        "response_format",
        "metadata",
        "lora_request",
    }
)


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


def as_fields(parameters: Mapping[str, Any]) -> JsonFields:
    return JsonFields(msgspec.json.encode({name: _value(name, each) for name, each in parameters.items()}))


def has_grammar(parameters: Mapping[str, Any]) -> bool:
    return any(name.startswith(("guided_", "structured_outputs", "response_format")) for name in parameters)


def parse_json(name: str, text: str, kind: Any = Any) -> Any:
    data = text.encode()
    check_structure(data)
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise InvalidRequestError(f"'{name}' is a string, so it must hold JSON: {error}.", name) from None


def _value(name: str, value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):  # It would be written as null.
        raise invalid(name[:100], "a finite number", value)
    if not isinstance(value, str):
        return value
    if name == "stop" and len(value) <= _LONGEST_STOP_LIST:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value, type=list[str])
    # Left as text, so that the limits of JSON hold for all of them together before any is built.
    return parse_json(name, value, msgspec.Raw) if name in _NEVER_STRINGS else value
