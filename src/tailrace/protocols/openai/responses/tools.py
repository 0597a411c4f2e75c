"""The tools of a request to `/v1/responses`, and the choice among them."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.custom_tools import Syntax, custom_tool
from tailrace.protocols.hosted_tools import NONE_IF_HOSTED
from tailrace.protocols.schemas import Cacheable, Json, at_most, unsupported
from tailrace.service import NamedTool, Tool
from tailrace.text.tools.definitions import MAX_TOOLS, ToolChoice
from tailrace.types import invalid

MAX_NAMESPACE_LENGTH = 128

# OpenAI's models see every tool that has no namespace in this one.
_DEFAULT_NAMESPACE = "functions"


class _ClientTool(Cacheable, kw_only=True):
    name: str
    description: str | None = None
    defer_loading: bool | None = None  # There is no tool search, so every tool is shown from the start.
    allowed_callers: Annotated[
        Any, unsupported(["direct"], ["direct", "programmatic"], ["programmatic", "direct"])
    ] = None
    is_async: Annotated[Any, unsupported(False)] = msgspec.field(default=None, name="async")


class FunctionTool(_ClientTool, tag="function"):
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Json | None = None


class FreeInput(Cacheable, tag="text"):
    pass


class GrammarInput(Cacheable, tag="grammar"):
    syntax: Syntax
    definition: str


class CustomTool(_ClientTool, tag="custom"):
    format: FreeInput | GrammarInput | None = None


class NamespaceTool(Cacheable, tag="namespace"):
    name: str
    description: str
    tools: Annotated[list[FunctionTool | CustomTool], at_most(MAX_TOOLS)]


AnyTool = FunctionTool | CustomTool | NamespaceTool
ToolList = Annotated[list[Annotated[AnyTool | None, NONE_IF_HOSTED]], at_most(MAX_TOOLS)]


class NamedFunction(Cacheable, tag="function"):
    name: str


class NamedCustomTool(NamedFunction, tag="custom"):
    pass


class AllowedTools(Cacheable, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Json], at_most(MAX_TOOLS)]


Choice = Literal["none", "auto", "required"] | NamedFunction | NamedCustomTool | AllowedTools


class Offered(NamedTuple):
    tool: Tool
    """As the model sees it."""
    names: Json
    """The fields that name it in a call."""
    is_custom: bool


class Tools:
    """Templates know no namespaces, so the model sees each member of one under a longer name."""

    def __init__(self, declared: Iterable[AnyTool | None], added: Iterable[AnyTool]) -> None:
        """A tool that the conversation has `added` replaces an earlier one of the same name."""
        self._by_name: dict[str, Offered] = {}
        for index, tool in enumerate(declared):
            for where, each in _flattened(f"tools[{index}]", tool) if tool else ():
                if self._by_name.setdefault(each.tool.name, each) is not each:
                    raise InvalidRequestError(f"'{where}' has the name of an earlier tool.", "tools")
        for tool in added:
            self._by_name |= {each.tool.name: each for _, each in _flattened("input", tool)}

    def called(self, name: str) -> Offered:
        """A model may call a tool that it was never offered."""
        return self._by_name.get(name) or Offered(Tool(name), {"name": name}, is_custom=False)

    def chosen(self, choice: Choice) -> tuple[list[Tool], ToolChoice]:
        """The tools to show, and the choice among them."""
        offered = list(self._by_name.values())
        if isinstance(choice, AllowedTools):
            names = {name for each in choice.tools if isinstance(name := each.get("name"), str)}
            return [each.tool for each in offered if names.intersection(each.names.values())], choice.mode
        tools = [each.tool for each in offered]
        if not isinstance(choice, NamedFunction):
            return tools, choice
        members = [each.tool.name for each in offered if each.names["name"] == choice.name]
        return tools, NamedTool(members[0] if len(members) == 1 else choice.name)


def flat_name(namespace: str | None, name: str) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    if len(namespace) > MAX_NAMESPACE_LENGTH:
        raise invalid("namespace", f"at most {MAX_NAMESPACE_LENGTH} characters", namespace)
    return f"{namespace.rstrip('_')}__{name}"


def _flattened(where: str, tool: AnyTool) -> Iterator[tuple[str, Offered]]:
    if not isinstance(tool, NamespaceTool):
        yield where, _offered(where, tool)
        return
    _require_name(where, tool.name)
    for position, member in enumerate(tool.tools):
        path = f"{where}.tools[{position}]"
        # The namespace is described once, because a copy for each member could be huge.
        yield path, _offered(path, member, tool.name, "" if position else tool.description)


def _offered(
    where: str, given: FunctionTool | CustomTool, namespace: str | None = None, preface: str = ""
) -> Offered:
    _require_name(where, given.name)
    name, description = flat_name(namespace, given.name), f"{preface}\n{given.description or ''}".strip()
    match given:
        case CustomTool(format=GrammarInput(syntax=syntax, definition=definition)):
            tool = custom_tool(name, description, syntax, definition)
        case CustomTool():
            tool = custom_tool(name, description)
        case FunctionTool():
            if given.output_schema:
                description += (
                    f"\nIts output has this schema: {msgspec.json.encode(given.output_schema).decode()}"
                )
            tool = Tool(name, description.lstrip() or None, given.parameters, bool(given.strict))
    names = {"name": given.name} | ({"namespace": namespace} if namespace else {})
    return Offered(tool, names, isinstance(given, CustomTool))


def _require_name(where: str, name: str) -> None:
    """The service sees only the joined name, where an empty half would pass."""
    if not name:
        raise invalid(f"{where}.name", "a name", name)
