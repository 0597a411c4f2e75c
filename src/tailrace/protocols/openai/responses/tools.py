"""Function tools, alone or in namespaces, and `tool_choice`."""

from typing import Any, Literal

from tailrace.protocols.conversation import Json
from tailrace.protocols.json_object import JsonObject, objects
from tailrace.service import NamedTool, Tool
from tailrace.types import invalid

MAX_NAMESPACE_LENGTH = 128

_MODES: tuple[Literal["none", "auto", "required"], ...] = ("none", "auto", "required")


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
