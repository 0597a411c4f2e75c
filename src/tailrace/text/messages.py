"""Puts chat messages in the form that templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from tailrace.errors import InvalidRequestError

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def prepare_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Copies, with null fields left out and content as one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message.", "messages")
    return [_prepare(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _prepare(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(f"{where} must be an object with a 'role' string.", "messages")
    fields = {key: value for key, value in message.items() if value is not None}
    content = fields.get("content", "")
    if isinstance(content, list | tuple):
        parts = (_text_of(part, f"{where}.content[{index}]") for index, part in enumerate(content))
        fields["content"] = "\n".join(parts)
    elif not isinstance(content, str):
        raise InvalidRequestError(f"{where}.content must be a string or a list of text parts.", "messages")
    # Clients and templates differ on this field's name, so it is offered under both usual ones.
    if reasoning := [fields[key] for key in _REASONING_KEYS if key in fields]:
        return {"thinking": reasoning[0]} | fields | {"reasoning_content": reasoning[0]}
    return fields


def _text_of(part: Any, where: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequestError(
                f"{where} has type {kind[:40]!r}, but this model takes only 'text' parts.", "messages"
            )
    raise InvalidRequestError(f'{where} must have the form {{"type": "text", "text": "..."}}.', "messages")
