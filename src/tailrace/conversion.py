"""Conversions of outside input: a file's bytes to text, and parsed JSON or YAML to a checked type."""

import json
from pathlib import Path
from typing import Any, TypeVar, overload

import msgspec

Value = TypeVar("Value")


def decode_text(data: bytes, origin: str | Path, error_type: type[Exception], errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Every line ending becomes a newline."""
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise error_type(
            f"{origin} is not valid {error.encoding.upper()} text at line {line}. Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


@overload
def convert(value: object, kind: type[Value]) -> Value: ...
@overload
def convert(value: object, kind: object) -> Any: ...
def convert(value: object, kind: object) -> Any:
    """Raises only `msgspec.ValidationError`. msgspec alone raises another error for a lone surrogate."""
    try:
        return msgspec.convert(value, kind)
    except UnicodeEncodeError as error:
        raise msgspec.ValidationError(f"{error.object!a:.100} is not valid Unicode") from None
