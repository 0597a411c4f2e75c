"""The messages, content blocks and tools of a request to `/v1/messages`, as a conversation."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from tailrace.protocols.conversation import Conversation, Piece, unpack_reasoning
from tailrace.protocols.hosted_tools import NONE_IF_HOSTED
from tailrace.protocols.schemas import Cacheable, Extensible, Json, unsupported
from tailrace.service import ImageSource, Tool

Effort = Literal["low", "medium", "high", "xhigh", "max"]

_NO_CITATIONS = unsupported({}, {"enabled": False})


class ClientTool(Cacheable):
    name: str
    input_schema: Json
    type: Literal["custom"] = "custom"
    description: str | None = None
    input_examples: list[Json] | None = None
    strict: bool = False
    eager_input_streaming: bool | None = None
    defer_loading: bool | None = None  # There is no tool search, so every tool is shown from the start.
    allowed_callers: Annotated[Any, unsupported(["direct"])] = None

    def for_service(self) -> Tool:
        description = self.description
        if self.input_examples:
            examples = msgspec.json.encode(self.input_examples).decode()
            description = f"{description or ''}\nExample inputs: {examples}".lstrip()
        return Tool(self.name, description, self.input_schema, self.strict)


OfferedTool = Annotated[ClientTool | None, NONE_IF_HOSTED]


class TextBlock(Extensible, tag="text"):
    text: str
    citations: Any = None  # Those of an earlier answer, whose text is all that the model needs.
    parsed_output: Any = None  # The anthropic package's own reading of the text.


class Base64Source(Cacheable, tag="base64"):
    media_type: Literal["image/png", "image/jpeg", "image/webp", "image/gif"]
    data: str


class UrlSource(Cacheable, tag="url"):
    url: str


class ImageBlock(Extensible, tag="image"):
    source: Base64Source | UrlSource
    transformations: Annotated[Any, unsupported({}, {"oversized_image": "downsize"})] = None


class TextSource(Cacheable, tag="text"):
    data: str
    media_type: Literal["text/plain"] = "text/plain"


class ContentSource(Cacheable, tag="content"):
    content: str | list[TextBlock | ImageBlock]


class DocumentBlock(Extensible, tag="document"):
    source: TextSource | ContentSource
    title: str = ""
    context: str = ""
    citations: Annotated[Any, _NO_CITATIONS] = None


class SearchResultBlock(Extensible, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]
    citations: Annotated[Any, _NO_CITATIONS] = None


class ToolReferenceBlock(Extensible, tag="tool_reference"):
    """What a client's own tool search has found."""

    tool_name: str


Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ThinkingBlock(Extensible, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Extensible, tag="tool_use"):
    id: str
    name: str
    input: Json
    caller: Annotated[Any, unsupported({"type": "direct"})] = None
    toolset_name: Annotated[Any, unsupported()] = None


class ToolResultBlock(Extensible, tag="tool_result"):
    tool_use_id: str
    content: str | list[Shown | ToolReferenceBlock] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"
    toolset_name: Annotated[Any, unsupported()] = None


class ToolName(Cacheable, tag="tool_reference"):
    name: str


class ToolDefinition(Cacheable, tag="tool_definition"):
    definition: OfferedTool


class ToolAddition(Extensible, tag="tool_addition"):
    tool: ToolName | ToolDefinition


class ToolRemoval(Extensible, tag="tool_removal"):
    tool: ToolName


Block = (
    Shown | ToolReferenceBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolAddition | ToolRemoval
)
AnyBlock = TypeVar("AnyBlock", bound=Block)


class UserMessage(Extensible, tag_field="role", tag="user"):
    content: str | list[Shown | ToolResultBlock]


class AssistantMessage(Extensible, tag_field="role", tag="assistant"):
    content: str | list[TextBlock | ThinkingBlock | ToolUseBlock]
    # Chat's field, which as a client's own key would be lost without a word.
    tool_calls: Annotated[Any, unsupported([])] = None


class EffortUpdate(Cacheable):
    effort: Effort | None = None


class SystemMessage(Extensible, tag_field="role", tag="system"):
    content: str | list[TextBlock | ToolAddition | ToolRemoval] = ""
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: EffortUpdate = msgspec.field(default_factory=EffortUpdate)


Message = UserMessage | AssistantMessage | SystemMessage


def conversation_of(messages: Sequence[Message]) -> Conversation:
    conversation = Conversation()
    last_user = max(
        (index for index, each in enumerate(messages) if isinstance(each, UserMessage)), default=0
    )
    for index, message in enumerate(messages):
        if isinstance(message, SystemMessage) and (
            not message.content or (message.clear_at == "next_user_message" and index < last_user)
        ):
            continue
        role = str(message.__struct_config__.tag)
        # An empty list is still a turn, or else the assistant's turn before it would be continued.
        for where, block in _blocks(f"messages[{index}].content", message.content or ""):
            _add(conversation, role, where, block)
    return conversation


def tools_after(messages: Sequence[Message], declared: Sequence[ClientTool | None]) -> list[Tool]:
    """The tools that are on offer once the system messages have made their changes."""
    added: dict[str, ClientTool] = {}
    removed: set[str] = set()
    for message in messages:
        for block in message.content if isinstance(message, SystemMessage) else ():
            match block:
                case ToolAddition(tool=ToolDefinition(definition=ClientTool() as tool)):
                    added[tool.name] = tool
                    removed.discard(tool.name)
                case ToolAddition(tool=ToolName(name=name)):
                    removed.discard(name)
                case ToolRemoval():
                    removed.add(block.tool.name)
    tools = [added.pop(tool.name, tool) for tool in declared if tool]
    return [tool.for_service() for tool in (*tools, *added.values()) if tool.name not in removed]


def has_image(content: str | Sequence[Block]) -> bool:
    for block in () if isinstance(content, str) else content:
        match block:
            case ImageBlock():
                return True
            case ToolResultBlock(content=inner) | DocumentBlock(source=ContentSource(content=inner)):
                if has_image(inner):
                    return True
    return False


def _add(conversation: Conversation, role: str, where: str, block: Block) -> None:
    match block:
        case ThinkingBlock(thinking=text):
            if block.signature and not text:
                text = unpack_reasoning(block.signature, f"{where}.signature")
            conversation.add_reasoning(text)
        case ToolUseBlock():
            conversation.add_call(block.id, block.name, block.input)
        case ToolResultBlock():
            pieces = _pieces_within(f"{where}.content", block.content)
            # Templates have no place for a failure but the text.
            if block.is_error or block.status == "failed":
                first = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
                pieces.insert(0, f"Error: {first}")
            conversation.add_result(block.tool_use_id, pieces, f"{where}.tool_use_id")
        case ToolAddition() | ToolRemoval():
            pass  # These change the list of tools.
        case _:
            conversation.add_content(role, _pieces(where, block))


def _blocks(where: str, content: str | Sequence[AnyBlock]) -> Iterator[tuple[str, AnyBlock | TextBlock]]:
    """Each block with its path. A string stands for one block of text."""
    if isinstance(content, str):
        yield f"{where}[0]", TextBlock(content)
    else:
        yield from ((f"{where}[{index}]", block) for index, block in enumerate(content))


def _pieces_within(where: str, content: str | Sequence[Shown | ToolReferenceBlock]) -> list[Piece]:
    return [piece for path, block in _blocks(where, content) for piece in _pieces(path, block)]


def _pieces(where: str, block: Shown | ToolReferenceBlock) -> list[Piece]:
    match block:
        case TextBlock():
            return [block.text]
        case ImageBlock(source=source):
            if isinstance(source, UrlSource):
                return [ImageSource(source.url, where)]
            return [ImageSource(f"data:{source.media_type};base64,{source.data}", where)]
        case DocumentBlock():
            content = block.source.data if isinstance(block.source, TextSource) else block.source.content
            heading = filter(None, [block.title, block.context])
            return [*heading, *_pieces_within(f"{where}.source.content", content)]
        case SearchResultBlock():
            return [block.title, block.source, *(each.text for each in block.content)]
        case ToolReferenceBlock():
            return [f"The tool {block.tool_name} can now be called."]
