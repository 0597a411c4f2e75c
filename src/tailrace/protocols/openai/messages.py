"""OpenAI's chat messages, checked and put in the form that chat templates expect."""

from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.types import checked_text, invalid, require_neutral

# Templates know "developer" by its older name, and some drop a role that they do not know.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TEXT_FOR_THE_TEMPLATE = ("name", "reasoning_content", "reasoning")
_TOOL_FIELDS = ("tool_calls", "tool_call_id", "function_call")
_NOT_SUPPORTED = ("audio", "refusal", "annotations")
# The prefix cache needs no marks.
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")


def template_messages(messages: list[Any]) -> list[dict[str, Any]]:
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _message(where: str, message: Any) -> dict[str, Any]:
    given = _fields(where, message)
    role = given.pop("role", None)
    # Many templates drop these without a word, and the model would answer a different conversation.
    tool_use = ["role"] if role in ("tool", "function") else []
    tool_use += [name for name in _TOOL_FIELDS if given.pop(name, "") not in ([], "")]
    if tool_use:
        param = f"{where}.{tool_use[0]}"
        raise InvalidRequestError(f"Tool calling is not supported, and '{param}' is part of it.", param)
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"{where}.role", f"one of {', '.join(_ROLES)}", role)
    for name in _NOT_SUPPORTED:
        require_neutral(f"{where}.{name}", given.pop(name, None), [], "")
    content = given.pop("content", "" if role == "assistant" else None)
    if isinstance(content, list):
        content = [_part(f"{where}.content[{index}]", part) for index, part in enumerate(content)] or ""
    elif not isinstance(content, str):
        raise invalid(f"{where}.content", "a string or a list of text parts", content)
    extras = {
        name: checked_text(f"{where}.{name}", given.pop(name))
        for name in _TEXT_FOR_THE_TEMPLATE
        if name in given
    }
    _refuse_the_rest(where, given)
    return {"role": _ROLES[role], "content": content, **extras}


def _part(where: str, part: Any) -> dict[str, str]:
    given = _fields(where, part)
    if (kind := given.pop("type", None)) != "text":
        raise invalid(f"{where}.type", "'text' (images, audio and files are not supported)", kind)
    text = checked_text(f"{where}.text", given.pop("text", None))
    _refuse_the_rest(where, given)
    return {"type": "text", "text": text}


def _fields(where: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise invalid(where, "an object", value)
    return {name: item for name, item in value.items() if item is not None and name not in _CACHE_HINTS}


def _refuse_the_rest(where: str, unread: dict[str, Any]) -> None:
    if unread:
        param = f"{where}.{next(iter(unread))[:100]}"
        raise InvalidRequestError(f"Unknown field '{param}'.", param)
