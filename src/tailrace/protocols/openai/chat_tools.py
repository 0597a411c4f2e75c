"""The tools of the chat API, the choice among them, and the calls of a reply."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.custom_tools import InputDecoder, custom_tool
from tailrace.protocols.schemas import Extensible, Json, Schema, at_most, unsupported
from tailrace.service import CallArguments, CallStart, NamedTool, Tool
from tailrace.text.tools.definitions import MAX_TOOLS, ToolChoice
from tailrace.types import invalid

ToolType = Literal[
    "function",
    "custom",
    # The rest are hosted tools, which the server would run itself. We have none.
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
    "file_search",
    "code_interpreter",
    "image_generation",
    "tool_search",
    "mcp",
]


class FunctionDefinition(Schema):
    name: str
    description: str = ""
    parameters: Json = msgspec.field(default_factory=dict)
    strict: bool = False
    defer_loading: bool | None = None


class InputGrammar(Schema):
    syntax: Literal["lark", "regex"]
    definition: str


class TextInput(Schema, tag="text"):
    pass


class GrammarInput(Schema, tag="grammar"):
    grammar: InputGrammar


class CustomDefinition(Schema):
    name: str
    description: str = ""
    format: TextInput | GrammarInput | None = None
    defer_loading: bool | None = None


class ChatTool(Extensible):
    """The field that `type` names holds the definition. A hosted tool has neither, and keys of its own."""

    type: ToolType = "function"
    function: FunctionDefinition | None = None
    custom: CustomDefinition | None = None
    defer_loading: bool | None = None
    """With no tool search to load it later, a deferred tool is shown from the start."""
    strict: Annotated[Any, unsupported(False)] = None
    """It belongs in `function`."""


class ToolName(Extensible):
    name: str


class ToolReference(Extensible):
    type: ToolType = "function"
    function: ToolName | None = None
    custom: ToolName | None = None


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Annotated[list[ToolReference], at_most(MAX_TOOLS)]


class ChosenTools(Schema):
    type: Literal[ToolType, "allowed_tools"]
    function: ToolName | None = None
    custom: ToolName | None = None
    allowed_tools: AllowedTools | None = None


ChatTools = Annotated[list[ChatTool] | None, at_most(MAX_TOOLS)]
ChatToolChoice = Literal["none", "auto", "required"] | ChosenTools | None


def offered_tools(given: ChatTools, choice: ChatToolChoice) -> tuple[list[Tool], ToolChoice]:
    """The tools that the model is shown, which are those that it may call and that a client can run."""
    definitions = (_body(f"tools[{index}]", tool) for index, tool in enumerate(given or ()))
    tools = [_tool(each) for each in definitions if each is not None]
    if isinstance(choice, ChosenTools):
        chosen = _body("tool_choice", choice)
        if chosen is None:
            message = f"'tool_choice' forces the hosted tool {choice.type!r}, which this server cannot run."
            raise InvalidRequestError(message, "tool_choice")
        if isinstance(chosen, ToolName):
            return tools, NamedTool(chosen.name)
        tools, choice = _allowed(tools, chosen), chosen.mode
    if choice == "required" and given and not tools:
        message = "'tool_choice' requires a call, but allows no tool other than hosted ones, which we lack."
        raise InvalidRequestError(message, "tool_choice")
    return tools, choice or "auto"


def _body(where: str, item: ChatTool | ToolReference | ChosenTools) -> Any:
    """The field that the item's `type` names, or None for a hosted tool."""
    if item.type not in item.__struct_fields__:
        return None
    if (body := getattr(item, item.type)) is None:
        path = f"{where}.{item.type}"
        raise InvalidRequestError(f"'{path}' is required. It must be an object.", path)
    return body


def _tool(given: FunctionDefinition | CustomDefinition) -> Tool:
    if isinstance(given, FunctionDefinition):
        return Tool(given.name, given.description, given.parameters, given.strict)
    if not isinstance(given.format, GrammarInput):
        return custom_tool(given.name, given.description)
    grammar = given.format.grammar
    return custom_tool(given.name, given.description, grammar.syntax, grammar.definition)


def _allowed(tools: list[Tool], allowed: AllowedTools) -> list[Tool]:
    known, names = {tool.name for tool in tools}, set()
    for index, reference in enumerate(allowed.tools):
        where = f"tool_choice.allowed_tools.tools[{index}]"
        if (named := _body(where, reference)) is not None:
            if named.name not in known:
                raise invalid(where, "the name of one of the tools", named.name)
            names.add(named.name)
    return [tool for tool in tools if tool.name in names]


class CallWriter:
    """Writes one choice's calls. The model calls a custom tool as a function, which is undone here."""

    def __init__(self, custom_names: frozenset[str]) -> None:
        self._custom_names = custom_names
        self._input: InputDecoder | None = None
        self._index = 0

    def whole(self, calls: Iterable[Json]) -> list[Json]:
        return [
            _as_custom(call) if call["function"]["name"] in self._custom_names else call for call in calls
        ]

    def deltas(self, part: CallStart | CallArguments) -> Iterator[Json]:
        if isinstance(part, CallStart):
            yield from self.finish()
            start = {"index": part.index, "id": part.id}
            if part.name in self._custom_names:
                self._input, self._index = InputDecoder(), part.index
                yield _delta(start | {"type": "custom", "custom": {"name": part.name, "input": ""}})
            else:
                yield _delta(start | {"type": "function", "function": {"name": part.name, "arguments": ""}})
        elif self._input is None:
            yield _delta({"index": part.index, "function": {"arguments": part.text}})
        elif text := self._input.feed(part.text):
            yield _delta({"index": part.index, "custom": {"input": text}})

    def finish(self) -> Iterator[Json]:
        """What the last call's decoder still holds."""
        decoder, self._input = self._input, None
        if decoder is not None and (text := decoder.finish()):
            yield _delta({"index": self._index, "custom": {"input": text}})


def custom_names(tools: ChatTools) -> frozenset[str]:
    return frozenset(tool.custom.name for tool in tools or () if tool.type == "custom" and tool.custom)


def _delta(call: Json) -> Json:
    return {"tool_calls": [call]}


def _as_custom(call: Json) -> Json:
    decoder, function = InputDecoder(), call["function"]
    text = decoder.feed(function["arguments"]) + decoder.finish()
    return {"id": call["id"], "type": "custom", "custom": {"name": function["name"], "input": text}}
