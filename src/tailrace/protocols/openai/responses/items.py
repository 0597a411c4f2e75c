"""Input and output items as a conversation, and function tools."""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.conversation import Conversation, Json, Piece, unpack_reasoning
from tailrace.protocols.http import MAX_BODY_BYTES
from tailrace.protocols.json_object import JsonObject, objects
from tailrace.protocols.openai.responses.store import ResponseStore, not_stored
from tailrace.service import NamedTool, Tool
from tailrace.service.images.sources import DETAILS, ImageSource
from tailrace.types import invalid

MAX_NAMESPACE_LENGTH = 128

_MODES: tuple[Literal["none", "auto", "required"], ...] = ("none", "auto", "required")

# Templates know "developer" by its older name, and some drop a role that they do not know.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TYPES = ("message", "reasoning", "function_call", "function_call_output", "item_reference")
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
# What a reply told of an item or its text, and the stream helpers' own copies.
_REPORTS = ("id", "status", "phase", "annotations", "logprobs", "parsed", "parsed_arguments")


class Tools:
    """Templates know no namespaces, so the model sees each such function under a longer name."""

    def __init__(self, given: Any) -> None:
        self.flat: list[Tool] = []
        self._namespaced: dict[str, Json] = {}
        for tool in objects("tools", given):
            if tool.choose("type", "function", "namespace") == "function":
                self._add(tool)
                continue
            namespace, description = tool.require("name", str), tool.require("description", str)
            _require_name(tool, namespace)
            for member in objects(tool.path("tools"), tool.require("tools")):
                member.choose("type", "function")
                self._add(member, namespace, description)
                description = ""  # Once is enough, and a copy for each member could be huge.

    def called(self, name: str) -> Json:
        """The fields that name the function in a call."""
        return self._namespaced.get(name, {"name": name})

    def _add(self, tool: JsonObject, namespace: str | None = None, preface: str = "") -> None:
        tool.require_neutral("allowed_callers", ["direct"])
        tool.require_neutral("defer_loading", False)
        tool.require_neutral("async", False)
        name = tool.require("name", str)
        _require_name(tool, name)
        description = f"{preface}\n{tool.take('description', str, '')}".strip() or None
        parameters, is_strict = tool.take("parameters", Json), tool.take("strict", bool, False)
        self.flat.append(Tool(flat_name(namespace, name), description, parameters, is_strict))
        if namespace:
            self._namespaced[flat_name(namespace, name)] = {"name": name, "namespace": namespace}


def _require_name(tool: JsonObject, name: str) -> None:
    """The service sees only the joined name, where an empty half would pass."""
    if not name:
        raise invalid(tool.path("name"), "a name", name)


def flat_name(namespace: str | None, name: str) -> str:
    if namespace and len(namespace) > MAX_NAMESPACE_LENGTH:
        raise invalid("namespace", f"at most {MAX_NAMESPACE_LENGTH} characters", namespace)
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def tool_choice(given: Any) -> Literal["none", "auto", "required"] | NamedTool:
    if isinstance(given, dict):
        choice = JsonObject("tool_choice", given)
        choice.choose("type", "function")
        named = NamedTool(choice.require("name", str))
        choice.finish()
        return named
    for mode in _MODES:
        if given == mode:
            return mode
    raise invalid("tool_choice", "'none', 'auto', 'required' or a function", given)


class _Output(msgspec.Struct):
    output: list[Json]


def item_id(kind: str, response_id: str, index: int) -> str:
    """It names its response, so the store needs no index of items."""
    return f"{_ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}_{index}"


def add_items(
    conversation: Conversation,
    items: Any,
    store: ResponseStore,
    on_recall: Callable[[int], None] = lambda size: None,
) -> None:
    """`on_recall` is told the size of each item that comes from the store."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    elif not isinstance(items, list):
        raise invalid("input", "a string or a list of items", items)
    find = _finder(store, on_recall)
    for item in objects("input", items):
        is_bare_id = "id" in item and "role" not in item
        kind = item.choose("type", *_TYPES, default="item_reference" if is_bare_id else "message")
        if kind == "item_reference":
            found = JsonObject(item.where, find(item.require("id", str), item.path("id")))
            _add(conversation, found.require("type"), found)
        else:
            _add(conversation, kind, item)


def _finder(store: ResponseStore, on_recall: Callable[[int], None]) -> Callable[[str, str], Json]:
    """Bounds the work that a small body of references can ask for."""
    size = 0

    @cache
    def output_of(response_id: str) -> dict[str, Json]:
        entry = store.get(response_id)
        items = msgspec.json.decode(entry.response, type=_Output).output if entry else []
        return {item["id"]: item for item in items}

    def find(wanted: str, param: str) -> Json:
        nonlocal size
        item = output_of("resp_" + wanted.partition("_")[2].rpartition("_")[0]).get(wanted)
        if item is None:
            raise InvalidRequestError(f"The item {not_stored(wanted)}", param)
        size += (item_size := len(msgspec.json.encode(item)))
        if size > MAX_BODY_BYTES:
            raise InvalidRequestError(f"The items referred to are over {MAX_BODY_BYTES} bytes.", "input")
        on_recall(item_size)
        return item

    return find


def _add(conversation: Conversation, kind: str, item: JsonObject) -> None:
    _drop_reports(item)
    match kind:
        case "message":
            role = _ROLES[item.choose("role", *_ROLES)]
            images = ["input_image"] if role == "user" else []
            conversation.add_content(role, _pieces(item, "content", "input_text", "output_text", *images))
        case "reasoning":
            conversation.add_reasoning(_reasoning(item))
        case "function_call":
            item.require_neutral("caller", {"type": "direct"})
            name = flat_name(item.take("namespace", str), item.require("name", str))
            conversation.add_call(item.require("call_id", str), name, item.require("arguments", str))
        case "function_call_output":
            item.require_neutral("caller", {"type": "direct"})
            for name in "name", "namespace":  # The call has them too.
                item.take(name, str)
            pieces = _pieces(item, "output", "input_text", "input_image")
            conversation.add_result(item.require("call_id", str), pieces, item.path("call_id"))


def _reasoning(item: JsonObject) -> str:
    """The fullest form that the client kept."""
    content = _text(item, "content", "reasoning_text", "text") if "content" in item else ""
    summary = _text(item, "summary", "summary_text") if "summary" in item else ""
    packed = item.take("encrypted_content", str)
    return content or (unpack_reasoning(packed, item.path("encrypted_content")) if packed else summary)


def _text(item: JsonObject, field: str, *types: str) -> str:
    return "\n".join(map(str, _pieces(item, field, *types)))


def _pieces(item: JsonObject, field: str, *types: str) -> list[Piece]:
    content = item.require(field)
    if isinstance(content, str):
        return [content]
    pieces: list[Piece] = []
    for part in objects(item.path(field), content):
        kind = part.choose("type", *types)
        _drop_reports(part)
        pieces.append(_image(part) if kind == "input_image" else part.require("text", str))
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return ["\n".join(texts)] if len(texts) == len(pieces) else pieces


def _image(part: JsonObject) -> ImageSource:
    part.require_neutral("file_id")
    part.require_neutral("detail", *DETAILS)
    return ImageSource(part.require("image_url", str), part.where)


def _drop_reports(given: JsonObject) -> None:
    for name in _REPORTS:
        given.take(name)
