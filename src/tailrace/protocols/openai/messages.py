"""The messages and tools of the chat API, which `/tokenize` takes too."""

from typing import Annotated, Any, Literal

import msgspec

from tailrace.protocols.conversation import MAX_MESSAGES
from tailrace.protocols.schemas import Cacheable, Json, Schema, at_most, unsupported
from tailrace.service import NamedTool, Tool
from tailrace.service.images.sources import DETAILS, ImageSource
from tailrace.text.tools.definitions import MAX_TOOLS, ToolChoice
from tailrace.types import invalid


class TextPart(Cacheable, tag="text"):
    text: str


class ImageUrl(Cacheable):
    url: str
    detail: Annotated[Any, unsupported(*DETAILS)] = None


class ImagePart(Cacheable, tag="image_url"):
    image_url: str | ImageUrl


class CalledFunction(Schema):
    name: str
    arguments: str | Json = ""
    parsed_arguments: Any = None  # Added by the openai package's stream helper.


class ToolCall(Cacheable):
    id: str
    function: CalledFunction
    type: Literal["function"] = "function"
    index: Any = None  # Added by the openai package's stream helper.


class ChatMessage(Cacheable):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | Literal[""] = ""
    tool_call_id: str | None = None
    parsed: Any = None  # The openai package's own reading of the content.
    audio: Annotated[Any, unsupported([], "")] = None
    refusal: Annotated[Any, unsupported([], "")] = None
    annotations: Annotated[Any, unsupported([], "")] = None
    function_call: Annotated[Any, unsupported([], "")] = None


class FunctionDefinition(Schema):
    name: str
    description: str = ""
    parameters: Json = msgspec.field(default_factory=dict)
    strict: bool = False


class ChatTool(Schema):
    function: FunctionDefinition
    type: Literal["function"] = "function"
    cache_control: Any = None


class FunctionName(Schema):
    name: str


class ChatNamedTool(Schema, tag="function"):
    function: FunctionName


Messages = Annotated[list[ChatMessage] | None, at_most(MAX_MESSAGES)]
ChatTools = Annotated[list[ChatTool] | None, at_most(MAX_TOOLS)]
ChatToolChoice = Literal["none", "auto", "required"] | ChatNamedTool | None


def has_images(messages: Messages) -> bool:
    lists = (message.content for message in messages or () if isinstance(message.content, list))
    return any(isinstance(part, ImagePart) for parts in lists for part in parts)


def tools_of(tools: ChatTools) -> list[Tool]:
    functions = (tool.function for tool in tools or ())
    return [Tool(each.name, each.description, each.parameters, each.strict) for each in functions]


def tool_choice_of(choice: ChatToolChoice) -> ToolChoice:
    return NamedTool(choice.function.name) if isinstance(choice, ChatNamedTool) else choice or "auto"


def template_messages(messages: Messages) -> list[Json]:
    converted = []
    call_ids: set[str] = set()
    for index, message in enumerate(messages or ()):
        where = f"messages[{index}]"
        converted.append(_for_template(where, message))
        if isinstance(message.tool_calls, list):
            call_ids.update(call.id for call in message.tool_calls)
        if message.role == "tool" and message.tool_call_id not in call_ids:
            raise invalid(f"{where}.tool_call_id", "the id of an earlier call", message.tool_call_id)
    return converted


def _for_template(where: str, message: ChatMessage) -> Json:
    role = message.role
    # Templates know "developer" by its older name, and some drop a role that they do not know.
    fields: Json = {"role": "system" if role == "developer" else role, "content": _content(where, message)}
    texts = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "reasoning": message.reasoning,
    }
    fields |= {name: text for name, text in texts.items() if text is not None}
    if calls := message.tool_calls:
        fields["tool_calls"] = list(map(_call, calls))
        if role != "assistant":
            expected = f"absent from a message with the role {role}"
            raise invalid(f"{where}.tool_calls", expected, fields["tool_calls"])
    if role == "tool":
        fields["tool_call_id"] = message.tool_call_id
    elif message.tool_call_id:
        expected = f"absent from a message with the role {role}"
        raise invalid(f"{where}.tool_call_id", expected, message.tool_call_id)
    return fields


def _content(where: str, message: ChatMessage) -> str | list[Json | ImageSource]:
    content, role = message.content, message.role
    if content is None and role != "assistant":
        raise invalid(f"{where}.content", "a string or a list of parts", None)
    if isinstance(content, str):
        return content
    if not content:
        return ""
    return [_part(f"{where}.content[{index}]", part, role) for index, part in enumerate(content)]


def _part(where: str, part: TextPart | ImagePart, role: str) -> Json | ImageSource:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    if role not in ("user", "tool"):
        raise invalid(f"{where}.type", f"'text' in a message with the role {role}", "image_url")
    return ImageSource(part.image_url if isinstance(part.image_url, str) else part.image_url.url, where)


def _call(call: ToolCall) -> Json:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": call.id, "type": "function", "function": function}
