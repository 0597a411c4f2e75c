"""A request's `metadata`, held to OpenAI's limits in every protocol that accepts it."""

from typing import Any

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.json_fields import JsonFields

MAX_PAIRS = 16
MAX_KEY_LENGTH = 64
MAX_VALUE_LENGTH = 512


def take_metadata(fields: JsonFields, kind: Any = dict[str, Any]) -> dict[str, Any]:
    """Where `kind` allows a value that is not a string, its JSON is measured."""
    metadata: dict[str, Any] = fields.take("metadata", kind, {})
    _check(len(metadata), MAX_PAIRS, "{} pairs")
    for key, value in metadata.items():
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        _check(len(key), MAX_KEY_LENGTH, "a key of {} characters")
        _check(len(text), MAX_VALUE_LENGTH, "a value of {} characters")
    return metadata


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"'metadata' has {what.format(count)}; the limit is {limit}.", "metadata")
