"""The messages of the chat API, which `/tokenize` takes too."""

from typing import Annotated, Any, Literal

from tailrace.protocols.conversation import MAX_MESSAGES
from tailrace.protocols.custom_tools import arguments_for
from tailrace.protocols.schemas import Cacheable, Extensible, Json, at_most, rule, unsupported
from tailrace.service.images.sources import DETAILS, ImageSource
from tailrace.types import invalid

# Some clients write an empty list for every field that they do not use.
_EMPTY_IS_ABSENT = rule(lambda convert, path, value: None if value == [] else convert(path, value))


class TextPart(Extensible, tag="text"):
    text: str


class RefusalPart(Extensible, tag="refusal"):
    refusal: str


class ImageUrl(Cacheable):
    url: str
    detail: Annotated[Any, unsupported(*DETAILS)] = None


class ImagePart(Extensible, tag="image_url"):
    image_url: str | ImageUrl


class CalledFunction(Extensible):
    name: str
    arguments: str | Json = ""


class FunctionCall(Extensible, tag="function"):
    id: str
    function: CalledFunction

    @classmethod
    def is_implied_by(cls, untagged: Json) -> bool:
        return True


class CalledCustomTool(Extensible):
    name: str
    input: str = ""


class CustomCall(Extensible, tag="custom"):
    id: str
    custom: CalledCustomTool


class ChatMessage(Extensible):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart | RefusalPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: Annotated[str | None, _EMPTY_IS_ABSENT] = None
    """What an assistant said in place of content."""
    tool_calls: list[FunctionCall | CustomCall] | Literal[""] = ""
    tool_call_id: str | None = None
    audio: Annotated[Any, unsupported([], "")] = None
    function_call: Annotated[Any, unsupported([], "")] = None
    # Other APIs would show the model these, so they are not passed over as a client's own keys.
    images: Annotated[Any, unsupported([], "")] = None
    prefix: Annotated[Any, unsupported(False)] = None
    partial: Annotated[Any, unsupported(False)] = None


Messages = Annotated[list[ChatMessage] | None, at_most(MAX_MESSAGES)]


def has_images(messages: Messages) -> bool:
    lists = (message.content for message in messages or () if isinstance(message.content, list))
    return any(isinstance(part, ImagePart) for parts in lists for part in parts)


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
    fields: Json = {"role": role, "content": _content(where, message)}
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
    if not content and message.refusal:
        return message.refusal
    if content is None and role != "assistant":
        raise invalid(f"{where}.content", "a string or a list of parts", None)
    if isinstance(content, str):
        return content
    if not content:
        return ""
    return [_part(f"{where}.content[{index}]", part, role) for index, part in enumerate(content)]


def _part(where: str, part: TextPart | ImagePart | RefusalPart, role: str) -> Json | ImageSource:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    if isinstance(part, RefusalPart):
        return {"type": "text", "text": part.refusal}
    if role not in ("user", "tool"):
        raise invalid(f"{where}.type", f"'text' in a message with the role {role}", "image_url")
    return ImageSource(part.image_url if isinstance(part.image_url, str) else part.image_url.url, where)


def _call(call: FunctionCall | CustomCall) -> Json:
    function: Json
    if isinstance(call, CustomCall):
        function = {"name": call.custom.name, "arguments": arguments_for(call.custom.input)}
    else:
        function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": call.id, "type": "function", "function": function}
