"""The schema of a request to `/v1/messages`, and its conversion to the service's terms."""

from typing import Annotated, Any, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.anthropic.messages import (
    Effort,
    Message,
    OfferedTool,
    SystemMessage,
    TextBlock,
    conversation_of,
    has_image,
    tools_after,
)
from tailrace.protocols.conversation import MAX_MESSAGES
from tailrace.protocols.requests import METADATA_LIMITS, GenerationRequest
from tailrace.protocols.schemas import Cacheable, Json, Unchecked, at_most, between, unsupported
from tailrace.protocols.turn import field_names
from tailrace.service import ChatRequest, ModelService, NamedTool, Tool
from tailrace.text.tools.definitions import MAX_TOOLS, ToolChoice
from tailrace.types import GuidedDecodingParams, invalid, require_neutral

# Claude Code's first system block. It is not for the model, and as it varies it would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
# Claude Code's `context_management`, which asks that nothing be cleared.
_KEEP_ALL_THINKING = [
    {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]} for keep in ("all", {"type": "all"})
]


class ToolUseChoice(Cacheable):
    """`name` goes with the type `tool`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Cacheable, kw_only=True):
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    """We write no updates or titles, so those show nothing."""
    block_binding: Json | None = None  # Thinking is not bound to its conversation, so no check can fail.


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
    effort: Effort | None = None
    task_budget: Annotated[Any, unsupported()] = None


class MessagesRequest(GenerationRequest):
    """`max_tokens` is required, except to count tokens."""

    messages: Annotated[list[Message], at_most(MAX_MESSAGES)]
    system: str | list[TextBlock] = ""
    max_tokens: Unchecked[int] = None
    stop_sequences: list[str] | None = None
    tools: Annotated[list[OfferedTool], at_most(MAX_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingAdaptive | ThinkingEnabled | ThinkingDisabled | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    mcp_servers: list[Json] | None = None  # They offer hosted tools, which are left out.

    # These cannot change the output.
    metadata: Annotated[Json | None, METADATA_LIMITS] = None
    cache_control: Json | None = None
    store: bool | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    billing_policy: Json | None = None
    diagnostics: Json | None = None
    server_timeout_minutes: int | None = None
    # These apply only after a refusal under Anthropic's policies.
    fallbacks: str | list[Json] | None = None
    fallback_credit_token: str | Json | None = None
    # Anthropic's package sends these as headers, but gateways may leave them in the body.
    betas: list[str] | None = None
    user_profile_id: str | None = None
    workspace_id: str | None = None

    container: Annotated[Any, unsupported()] = None
    compaction: Annotated[Any, unsupported()] = None
    thread: Annotated[Any, unsupported()] = None
    resumption: Annotated[Any, unsupported({"type": "disabled"})] = None
    context_management: Annotated[Any, unsupported({}, {"edits": []}, *_KEEP_ALL_THINKING)] = None

    @property
    def has_images(self) -> bool:
        return any(has_image(message.content) for message in self.messages)

    @property
    def has_grammar(self) -> bool:
        may_add_tools = any(isinstance(message, SystemMessage) for message in self.messages)
        has_budget = isinstance(self.thinking, ThinkingEnabled)  # It reads the vocabulary, as a grammar does.
        has_format = self.output_config.format or self.output_format
        return bool(self.tools or may_add_tools or has_budget or has_format)

    @property
    def effort(self) -> Effort | None:
        """The latest system message that sets one overrides the request's."""
        updates = (
            each.output_config.effort for each in self.messages[::-1] if isinstance(each, SystemMessage)
        )
        return next(filter(None, updates), self.output_config.effort)


class MessageTurn:
    """A request in the service's terms."""

    def __init__(self, service: ModelService, request: MessagesRequest) -> None:
        thinking, guided = request.thinking, _constraint(request)
        self.shows_thinking = thinking is None or thinking.display == "summarized"
        template_variables = _template_variables(service, thinking, request.effort)
        self.names = {
            "stop": "stop_sequences",
            "guided_decoding": "output_config.format" if guided else "tools",
            "continue_final_message": "messages",
            "thinking_token_budget": "thinking.budget_tokens",
        }
        overrides: Json = {"stop": request.stop_sequences, "guided_decoding": guided}
        if isinstance(thinking, ThinkingEnabled) and service.chat.has_reasoning:
            overrides["thinking_token_budget"] = thinking.budget_tokens
        with field_names(self.names):
            self.params = request.sampling_params(**overrides)
        messages = template_messages(request)
        if messages[-1:] == [{"role": "assistant", "content": ""}]:
            messages.pop()
        choice = request.tool_choice or ToolUseChoice("auto")
        tools = tools_after(request.messages, request.tools)
        self.chat = ChatRequest(
            messages=messages,
            tools=tools,
            tool_choice=_tool_choice(choice, tools, has_hosted=None in request.tools),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=bool(messages) and _is_prefill(messages[-1]),
            chat_template_kwargs=template_variables | request.chat_template_kwargs,
        )


def template_messages(request: MessagesRequest) -> list[Json]:
    if not request.messages:
        raise invalid("messages", "a list of one or more messages", request.messages)
    texts = [request.system] if isinstance(request.system, str) else [each.text for each in request.system]
    kept = (text for text in texts if not text.startswith(_BILLING_HEADER) or "\n" in text.strip())
    return conversation_of(request.messages).messages("\n".join(kept))


def _template_variables(service: ModelService, thinking: _Thinking | None, limit: str | None) -> Json:
    """Reasoning is off unless asked for, as at Anthropic, whose clients expect text in the first block."""
    efforts = service.chat.format.efforts
    if isinstance(thinking, ThinkingDisabled) and efforts.off is None:
        message = "'thinking' turns reasoning off, but this model's chat template has no such switch."
        raise InvalidRequestError(message, "thinking")
    is_on = isinstance(thinking, ThinkingAdaptive | ThinkingEnabled)
    # A model that was trained to reason every time is kept from it only on request.
    is_on |= efforts.off is None or (efforts.always_opens and not isinstance(thinking, ThinkingDisabled))
    if limit is None:
        return efforts.on if is_on else efforts.off or {}
    effort = efforts.within(limit)
    must_reason = isinstance(thinking, ThinkingEnabled) and bool(efforts.levels)
    if effort is None or (must_reason and effort.level == "none"):
        # Claude Code looks for these exact words, and then asks again without the effort.
        raise InvalidRequestError("This model does not support the effort parameter.")
    return effort.template_variables if is_on else efforts.off or {}


def _is_prefill(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _constraint(request: MessagesRequest) -> GuidedDecodingParams | None:
    if request.output_config.format:
        require_neutral("output_format", msgspec.to_builtins(request.output_format))
    given = request.output_config.format or request.output_format
    return GuidedDecodingParams(json=given.schema) if given else None


def _tool_choice(choice: ToolUseChoice, tools: list[Tool], *, has_hosted: bool) -> ToolChoice:
    is_forced = choice.type in ("any", "tool")
    if has_hosted and is_forced and not any(choice.name in (None, tool.name) for tool in tools):
        message = "'tool_choice' must force one of the client's own tools: this server runs no hosted tools."
        raise InvalidRequestError(message, "tool_choice")
    param = "tool_choice.name"
    if choice.type == "tool":
        if choice.name is None:
            raise InvalidRequestError(f"'{param}' is required.", param)
        return NamedTool(choice.name)
    if choice.name is not None:
        raise invalid(param, "absent unless the type is 'tool'", choice.name)
    return "required" if choice.type == "any" else choice.type
