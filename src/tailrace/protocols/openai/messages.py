"""OpenAI's chat messages, checked and put in the form that chat templates expect."""

from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.protocols.conversation import MAX_MESSAGES, counted
from tailrace.protocols.json_object import JsonObject
from tailrace.service.images.sources import DETAILS, ImageSource
from tailrace.text.tools.definitions import function_of
from tailrace.types import checked_text, invalid, require_neutral

# Templates know "developer" by its older name, and some drop a role that they do not know.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_FOR_THE_TEMPLATE = ("name", "reasoning_content", "reasoning")
_NOT_SUPPORTED = ("audio", "refusal", "annotations", "function_call")
# The prefix cache needs no marks.
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")


def template_messages(messages: list[Any]) -> list[dict[str, Any]]:
    counted("messages", messages, MAX_MESSAGES)
    checked = [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]
    call_ids: set[str] = set()
    for index, message in enumerate(checked):
        call_ids.update(call["id"] for call in message.get("tool_calls", ()))
        if message["role"] == "tool" and message["tool_call_id"] not in call_ids:
            raise invalid(
                f"messages[{index}].tool_call_id", "the id of an earlier call", message["tool_call_id"]
            )
    return checked


def _message(where: str, message: Any) -> dict[str, Any]:
    given = _fields(where, message)
    role = given.pop("role", None)
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"{where}.role", f"one of {', '.join(_ROLES)}", role)
    for name in _NOT_SUPPORTED:
        require_neutral(f"{where}.{name}", given.pop(name, None), [], "")
    content = given.pop("content", "" if role == "assistant" else None)
    if isinstance(content, list):
        content = [_part(f"{where}.content[{index}]", part, role) for index, part in enumerate(content)] or ""
    elif not isinstance(content, str):
        raise invalid(f"{where}.content", "a string or a list of parts", content)
    extras: dict[str, Any] = {
        name: checked_text(f"{where}.{name}", given.pop(name))
        for name in _TEXT_FOR_THE_TEMPLATE
        if name in given
    }
    if role == "tool":
        extras["tool_call_id"] = checked_text(f"{where}.tool_call_id", given.pop("tool_call_id", None))
    elif role == "assistant":
        given.pop("parsed", None)  # The openai package's own reading of the content.
        if not isinstance(calls := given.pop("tool_calls", []), list):
            raise invalid(f"{where}.tool_calls", "a list of calls", calls)
        if calls:
            extras["tool_calls"] = [_call(f"{where}.tool_calls[{i}]", call) for i, call in enumerate(calls)]
    for name in "tool_calls", "tool_call_id":
        if (stray := given.pop(name, "")) not in ([], ""):
            raise invalid(f"{where}.{name}", f"absent from a message with the role {role}", stray)
    _refuse_the_rest(where, given)
    return {"role": _ROLES[role], "content": content, **extras}


def _call(where: str, call: Any) -> dict[str, Any]:
    # The openai package's stream helper adds `parsed_arguments` and `index`.
    given = function_of(
        where, call, ("name", "arguments", "parsed_arguments"), ("id", "index", *_CACHE_HINTS)
    )
    arguments = given.get("arguments", "")
    if not isinstance(arguments, dict):
        arguments = checked_text(f"{where}.function.arguments", arguments)
    function = {"name": checked_text(f"{where}.function.name", given.get("name")), "arguments": arguments}
    return {"id": checked_text(f"{where}.id", call.get("id")), "type": "function", "function": function}


def _part(where: str, part: Any, role: str) -> dict[str, str] | ImageSource:
    given = _fields(where, part)
    kind, takes_images = given.pop("type", None), role in ("user", "tool")
    if kind == "image_url" and takes_images:
        image = given.pop("image_url", None)
        _refuse_the_rest(where, given)
        return _image(where, {"url": image} if isinstance(image, str) else image)
    if kind != "text":
        kinds = "'text' or 'image_url'" if takes_images else f"'text' in a message with the role {role}"
        raise invalid(f"{where}.type", kinds, kind)
    text = checked_text(f"{where}.text", given.pop("text", None))
    _refuse_the_rest(where, given)
    return {"type": "text", "text": text}


def _image(where: str, value: Any) -> ImageSource:
    image = JsonObject(f"{where}.image_url", value)
    url = image.require("url", str)
    image.require_neutral("detail", *DETAILS)
    image.finish()
    return ImageSource(url, where)


def _fields(where: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise invalid(where, "an object", value)
    return {name: item for name, item in value.items() if item is not None and name not in _CACHE_HINTS}


def _refuse_the_rest(where: str, unread: dict[str, Any]) -> None:
    if unread:
        param = f"{where}.{next(iter(unread))[:100]}"
        raise InvalidRequestError(f"Unknown field '{param}'.", param)
