"""Tool definitions and `tool_choice`, with their validation."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.text.syntax import NAME_CHARACTER
from tailrace.types import checked_text, invalid

MAX_TOOLS = 1024
_NAME = re.compile(NAME_CHARACTER + "{1,128}")


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    """The JSON schema of the arguments object, or None if the tool takes no arguments."""
    strict: bool = False
    """Whether guided decoding enforces the schema even when `tool_choice` is "auto"."""

    def as_given(self) -> dict[str, Any]:
        """Returns the tool as transformers' `apply_chat_template` takes it."""
        given = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in given.items() if value}}

    def for_template(self) -> dict[str, Any]:
        """Returns the tool with every field present, since some templates fail if one is missing."""
        parameters = dict(self.parameters or {"type": "object", "properties": {}})
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


class NamedTool(msgspec.Struct, frozen=True):
    """A `tool_choice` that requires exactly one call of this tool."""

    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedTool


def check_tools(tools: Sequence[Tool], choice: ToolChoice) -> None:
    if len(tools) > MAX_TOOLS:
        raise InvalidRequestError(f"There are {len(tools)} tools, over the limit of {MAX_TOOLS}.", "tools")
    names = set()
    for index, tool in enumerate(tools):
        problem = None
        if not _NAME.fullmatch(tool.name):
            problem = "needs a name of 1 to 128 letters, digits or any of _ . : -"
        elif tool.name in names:
            problem = "has the name of an earlier tool"
        elif (tool.parameters or {}).get("type", "object") != "object":
            problem = "needs a schema of type 'object' for its parameters"
        if problem:
            raise InvalidRequestError(f"tools[{index}] ({tool.name[:128]!r}) {problem}.", "tools")
        to_json(tool.for_template(), "tools")
        names.add(tool.name)
    if choice == "required" and not tools:
        raise InvalidRequestError("'tool_choice' requires a call, but there are no tools.", "tool_choice")
    if isinstance(choice, NamedTool) and choice.name not in names:
        raise invalid("tool_choice", "the name of one of the tools", choice.name)


def to_json(value: Any, param: str) -> str:
    """Serializes with the same spacing as chat templates use."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"'{param}' holds something that is not JSON: {error}.", param) from None


def read_tools(tools: object) -> list[Tool]:
    """Parses tools in the form that OpenAI's chat API and transformers share."""
    if not isinstance(tools, list | tuple):
        raise invalid("tools", "a list of tools", tools)
    return [_read_tool(f"tools[{index}]", tool) for index, tool in enumerate(tools)]


def read_tool_choice(choice: object) -> ToolChoice:
    match choice:
        case None | "auto":
            return "auto"
        case "none":
            return "none"
        case "required":
            return "required"
        case {"type": "function"}:
            name = function_of("tool_choice", choice, ("name",)).get("name")
            return NamedTool(checked_text("tool_choice.function.name", name))
    expected = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
    raise invalid("tool_choice", expected, choice)


def function_of(where: str, value: Any, known: Sequence[str], beside: Sequence[str] = ()) -> dict[str, Any]:
    """The `known` fields of `{"type": "function", "function": {...}}`, which may have others `beside`."""
    if isinstance(value, Mapping) and value.get("type") not in (None, "function"):
        raise invalid(f"{where}.type", "'function'", value["type"])
    outer = _fields(where, value, ("type", "function", *beside))
    return _fields(f"{where}.function", outer.get("function"), known)


def _read_tool(where: str, tool: object) -> Tool:
    given = function_of(where, tool, Tool.__struct_fields__, beside=("cache_control",))
    where += ".function"
    if not isinstance(parameters := given.get("parameters", {}), Mapping):
        raise invalid(f"{where}.parameters", "a JSON schema", parameters)
    if not isinstance(strict := given.get("strict", False), bool):
        raise invalid(f"{where}.strict", "true or false", strict)
    name = checked_text(f"{where}.name", given.get("name"))
    return Tool(name, checked_text(f"{where}.description", given.get("description", "")), parameters, strict)


def _fields(where: str, value: object, known: Sequence[str]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise invalid(where, "an object", value)
    given = {name: item for name, item in value.items() if item is not None}
    for name in given:
        if name not in known:
            param = f"{where}.{str(name)[:100]}"
            raise InvalidRequestError(f"Unknown field '{param}'.", param)
    return given
