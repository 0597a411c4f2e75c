"""Keeps a caller's text from being read as special tokens of the form `<|name|>`.

A seam goes inside each such spelling and passes through the chat template. The tokenizer drops it, and lets
no token span it. It follows `<|`, where words are split anyway, so the ids are those of plain text.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.text.messages import Verbatim

# Random, so that no text has one of its own.
SEAM = f"seam{os.urandom(6).hex()}"
_OPENING = re.compile(r"<\|(?=\w+\|>)")


def with_seams(value: Any, param: str) -> Any:
    """A copy of JSON-like data, with seams in every string."""
    try:
        return _with_seams(value)
    except RecursionError:
        raise InvalidRequestError(f"'{param}' is nested too deeply.", param) from None


def _with_seams(value: Any) -> Any:
    if isinstance(value, str):
        text = _OPENING.sub(f"<|{SEAM}", value)
        return Verbatim(text) if isinstance(value, Verbatim) else text
    if isinstance(value, Mapping):
        return {_with_seams(key): _with_seams(each) for key, each in value.items()}
    return list(map(_with_seams, value)) if isinstance(value, list | tuple) else value
