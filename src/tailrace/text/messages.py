"""Puts chat messages in the form that templates expect."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tailrace.errors import InvalidRequestError

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Random, so that no text can pass for an image.
_MARK = f"<image {os.urandom(16).hex()} "
_MARKS = re.compile(rf"{_MARK}(\d+)>")


class Verbatim(str):
    """Text that a template's `tojson` leaves as it is, where it would be encoded a second time."""


def prepare_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Copies, with null fields left out and content as one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message.", "messages")
    return [_prepare(message, f"messages[{index}]") for index, message in enumerate(messages)]


def image_mark(number: int) -> str:
    """Stands for an image in a message's text, until the template gets the message."""
    return f"{_MARK}{number}>"


def marked_images(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Their numbers, in the order that they now come in."""
    contents = (each for message in messages if isinstance(each := message.get("content"), str))
    return [int(number) for content in contents for number in _MARKS.findall(content)]


def texts_around_images(content: str) -> list[str]:
    return _MARKS.split(content)[::2]


def with_parts(message: dict[str, Any], even_for_text: bool) -> dict[str, Any]:
    """Templates know an image only as a part, and some know text in no other form."""
    if (content := message.get("content")) is None or not (even_for_text or _MARK in content):
        return message
    parts = []
    for at, text in enumerate(texts_around_images(content)):
        parts += [{"type": "image"}] if at else []
        parts += [{"type": "text", "text": text}] if text or not content else []
    return message | {"content": parts}


def _prepare(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(f"{where} must be an object with a 'role' string.", "messages")
    fields = {key: value for key, value in message.items() if value is not None}
    content = fields.get("content", "")
    if isinstance(content, list | tuple):
        parts = (text_of(part, f"{where}.content[{index}]") for index, part in enumerate(content))
        fields["content"] = "\n".join(parts)
    elif not isinstance(content, str):
        raise InvalidRequestError(f"{where}.content must be a string or a list of text parts.", "messages")
    # Clients and templates differ on this field's name, so it is offered under both usual ones.
    if reasoning := [fields[key] for key in _REASONING_KEYS if key in fields]:
        return {"thinking": reasoning[0]} | fields | {"reasoning_content": reasoning[0]}
    return fields


def text_of(part: Any, where: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequestError(
                f"{where} has type {kind[:40]!r}, but this model takes only 'text' parts.", "messages"
            )
    raise InvalidRequestError(f'{where} must have the form {{"type": "text", "text": "..."}}.', "messages")
