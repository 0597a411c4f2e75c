"""The schema of a request to `/v1/messages`, and its conversion to the service's terms."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.conversation import MAX_MESSAGES, Conversation, Piece, unpack_reasoning
from tailrace.protocols.effort import effort_within, has_reasoning_switch, reasoning_switch
from tailrace.protocols.requests import METADATA_LIMITS, GenerationRequest
from tailrace.protocols.schemas import Cacheable, Json, Unchecked, at_most, between, unsupported
from tailrace.protocols.turn import field_names, placed_for_template
from tailrace.service import ChatRequest, ImageSource, ModelService, NamedTool, Tool
from tailrace.text.tools.definitions import MAX_TOOLS, ToolChoice
from tailrace.types import GuidedDecodingParams, invalid, require_neutral

# Claude Code's first system block. It is not for the model, and as it varies it would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
# Claude Code's `context_management`, which asks that nothing be cleared.
_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


class TextBlock(Cacheable, tag="text"):
    text: str
    citations: Annotated[Any, unsupported([])] = None
    parsed_output: Any = None  # The anthropic package's own reading of the text.


class Base64Source(Cacheable, tag="base64"):
    media_type: Literal["image/png", "image/jpeg", "image/webp", "image/gif"]
    data: str


class UrlSource(Cacheable, tag="url"):
    url: str


class ImageBlock(Cacheable, tag="image"):
    source: Base64Source | UrlSource


class ThinkingBlock(Cacheable, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Cacheable, tag="tool_use"):
    id: str
    name: str
    input: Json
    caller: Annotated[Any, unsupported({"type": "direct"})] = None


class ToolResultBlock(Cacheable, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


Block = TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
AnyBlock = TypeVar("AnyBlock", bound=Block)


class UserMessage(Cacheable, tag_field="role", tag="user"):
    content: str | list[TextBlock | ImageBlock | ToolResultBlock]


class AssistantMessage(Cacheable, tag_field="role", tag="assistant"):
    content: str | list[TextBlock | ThinkingBlock | ToolUseBlock]


class SystemMessage(Cacheable, tag_field="role", tag="system"):
    content: str | list[TextBlock]


class CustomTool(Cacheable):
    name: str
    input_schema: Json
    type: Literal["custom"] = "custom"
    description: str | None = None
    input_examples: list[Json] | None = None
    strict: bool = False
    eager_input_streaming: bool | None = None
    allowed_callers: Annotated[Any, unsupported(["direct"])] = None
    defer_loading: Annotated[Any, unsupported(False)] = None


class ToolUseChoice(Cacheable):
    """`name` goes with the type `tool`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Cacheable, kw_only=True):
    display: Literal["summarized", "omitted"] = "summarized"


class ThinkingAdaptive(_Thinking, tag="adaptive"):
    pass


class ThinkingEnabled(_Thinking, tag="enabled"):
    budget_tokens: Annotated[int, between(1)]


class ThinkingDisabled(_Thinking, tag="disabled"):
    pass


class OutputFormat(Cacheable, tag="json_schema"):
    schema: Json


class OutputConfig(Cacheable):
    format: OutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class MessagesRequest(GenerationRequest):
    """`max_tokens` is required, except to count tokens."""

    messages: Annotated[list[UserMessage | AssistantMessage | SystemMessage], at_most(MAX_MESSAGES)]
    system: str | list[TextBlock] = ""
    max_tokens: Unchecked[int] = None
    stop_sequences: list[str] | None = None
    tools: Annotated[list[CustomTool], at_most(MAX_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingAdaptive | ThinkingEnabled | ThinkingDisabled | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.
    metadata: Annotated[Json | None, METADATA_LIMITS] = None
    cache_control: Json | None = None  # We cache anyway.

    container: Annotated[Any, unsupported()] = None
    mcp_servers: Annotated[Any, unsupported([])] = None
    inference_geo: Annotated[Any, unsupported()] = None
    service_tier: Annotated[Any, unsupported("auto", "standard_only")] = None
    speed: Annotated[Any, unsupported("standard")] = None
    context_management: Annotated[Any, unsupported({}, {"edits": []}, _KEEP_ALL_THINKING)] = None

    @property
    def has_images(self) -> bool:
        return any(_has_image(message.content) for message in self.messages)

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools or self.output_config.format or self.output_format)


class MessageTurn:
    """A request in the service's terms."""

    def __init__(self, service: ModelService, request: MessagesRequest) -> None:
        thinking, guided = request.thinking, _constraint(request)
        self.thinking_budget = thinking.budget_tokens if isinstance(thinking, ThinkingEnabled) else None
        self.shows_thinking = thinking is None or thinking.display != "omitted"
        template_variables = _template_variables(service, thinking, request.output_config.effort)
        self.names = {
            "stop": "stop_sequences",
            "guided_decoding": "output_config.format" if guided else "tools",
            "continue_final_message": "messages",
        }
        with field_names(self.names):
            self.params = request.sampling_params(stop=request.stop_sequences, guided_decoding=guided)
        messages = template_messages(request)
        if messages[-1:] == [{"role": "assistant", "content": ""}]:
            messages.pop()
        choice = request.tool_choice or ToolUseChoice("auto")
        self.chat = ChatRequest(
            messages=placed_for_template(service, messages),
            tools=list(map(_tool, request.tools)),
            tool_choice=_tool_choice(choice),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=bool(messages) and _is_prefill(messages[-1]),
            chat_template_kwargs=template_variables,
        )


def template_messages(request: MessagesRequest) -> list[Json]:
    if not request.messages:
        raise invalid("messages", "a list of one or more messages", request.messages)
    conversation = Conversation()
    for index, message in enumerate(request.messages):
        role = str(message.__struct_config__.tag)
        # An empty list is still a turn, or else the assistant's turn before it would be continued.
        for where, block in _blocks(f"messages[{index}].content", message.content or ""):
            _add(conversation, role, where, block)
    texts = [request.system] if isinstance(request.system, str) else [each.text for each in request.system]
    kept = (text for text in texts if not text.startswith(_BILLING_HEADER) or "\n" in text.strip())
    return conversation.messages("\n".join(kept))


def _add(conversation: Conversation, role: str, where: str, block: Block) -> None:
    match block:
        case TextBlock() | ImageBlock():
            conversation.add_content(role, [_piece(where, block)])
        case ThinkingBlock(thinking=text):
            if block.signature and not text:
                text = unpack_reasoning(block.signature, f"{where}.signature")
            conversation.add_reasoning(text)
        case ToolUseBlock():
            conversation.add_call(block.id, block.name, block.input)
        case ToolResultBlock():
            pieces = [_piece(*each) for each in _blocks(f"{where}.content", block.content)]
            # Templates have no place for a failure but the text.
            if block.is_error or block.status == "failed":
                first = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
                pieces.insert(0, f"Error: {first}")
            conversation.add_result(block.tool_use_id, pieces, f"{where}.tool_use_id")


def _blocks(where: str, content: str | Sequence[AnyBlock]) -> Iterator[tuple[str, AnyBlock | TextBlock]]:
    """Each block with its path. A string stands for one block of text."""
    if isinstance(content, str):
        yield f"{where}[0]", TextBlock(content)
    else:
        yield from ((f"{where}[{index}]", block) for index, block in enumerate(content))


def _piece(where: str, block: TextBlock | ImageBlock) -> Piece:
    if isinstance(block, TextBlock):
        return block.text
    if isinstance(source := block.source, UrlSource):
        return ImageSource(source.url, where)
    return ImageSource(f"data:{source.media_type};base64,{source.data}", where)


def _has_image(content: str | Sequence[Block]) -> bool:
    return not isinstance(content, str) and any(
        _has_image(block.content) if isinstance(block, ToolResultBlock) else isinstance(block, ImageBlock)
        for block in content
    )


def _template_variables(service: ModelService, thinking: _Thinking | None, limit: str | None) -> Json:
    """Reasoning is off unless asked for, as at Anthropic, whose clients expect text in the first block."""
    if (
        isinstance(thinking, ThinkingDisabled)
        and service.chat.has_reasoning
        and not has_reasoning_switch(service)
    ):
        message = "'thinking' turns reasoning off, but this model's chat template has no such switch."
        raise InvalidRequestError(message, "thinking")
    is_on = isinstance(thinking, ThinkingAdaptive | ThinkingEnabled)
    if limit is None:
        return reasoning_switch(is_on)
    effort = effort_within(service, limit)
    must_reason = isinstance(thinking, ThinkingEnabled)
    if effort is None or (must_reason and effort.template_variables == reasoning_switch(False)):
        # Claude Code looks for these exact words, and then asks again without the effort.
        raise InvalidRequestError("This model does not support the effort parameter.")
    return effort.template_variables | ({} if is_on else reasoning_switch(False))


def _is_prefill(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _constraint(request: MessagesRequest) -> GuidedDecodingParams | None:
    if request.output_config.format:
        require_neutral("output_format", msgspec.to_builtins(request.output_format))
    given = request.output_config.format or request.output_format
    return GuidedDecodingParams(json=given.schema) if given else None


def _tool(tool: CustomTool) -> Tool:
    description = tool.description
    if tool.input_examples:
        examples = msgspec.json.encode(tool.input_examples).decode()
        description = f"{description or ''}\nExample inputs: {examples}".lstrip()
    return Tool(tool.name, description, tool.input_schema, tool.strict)


def _tool_choice(choice: ToolUseChoice) -> ToolChoice:
    param = "tool_choice.name"
    if choice.type == "tool":
        if choice.name is None:
            raise InvalidRequestError(f"'{param}' is required.", param)
        return NamedTool(choice.name)
    if choice.name is not None:
        raise invalid(param, "absent unless the type is 'tool'", choice.name)
    return "required" if choice.type == "any" else choice.type
