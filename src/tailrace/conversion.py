"""Parsed JSON or YAML to a checked type."""

from typing import Any, TypeVar, overload

import msgspec

Value = TypeVar("Value")


@overload
def convert(value: object, kind: type[Value]) -> Value: ...
@overload
def convert(value: object, kind: object) -> Any: ...
def convert(value: object, kind: object) -> Any:
    """Raises only `msgspec.ValidationError`. msgspec's own fails otherwise on half a surrogate pair."""
    try:
        return msgspec.convert(value, kind)
    except UnicodeEncodeError as error:
        raise msgspec.ValidationError(f"{error.object!a:.100} is not valid Unicode") from None
