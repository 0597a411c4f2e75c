"""A request to `/v1/messages`, with its messages and content blocks, in the service's terms."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.conversation import MAX_MESSAGES, Conversation, Json, Piece, counted, unpack_reasoning
from tailrace.protocols.effort import effort_within, has_reasoning_switch, reasoning_switch
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.json_object import JsonObject, objects
from tailrace.protocols.metadata import take_metadata
from tailrace.protocols.turn import field_names, placed_for_template, take_sampling
from tailrace.service import ChatRequest, ImageSource, ModelService, NamedTool, Tool
from tailrace.text.tools.definitions import MAX_TOOLS
from tailrace.types import MAX_COUNT, GuidedDecodingParams, SamplingParams, checked_integer, invalid

_BLOCK_TYPES = {
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "tool_use"),
    "system": ("text",),
}
_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")
# Claude Code's first system block. It is not for the model, and as it varies it would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"

# Features that we lack, each with the values that turn it off.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "container": (),
    "mcp_servers": ([],),
    "inference_geo": (),
    "service_tier": ("auto", "standard_only"),
    "speed": ("standard",),
    # The last is Claude Code's, and asks that nothing be cleared.
    "context_management": (
        {},
        {"edits": []},
        {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    ),
}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")


def template_messages(system: Any, messages: Any) -> list[Json]:
    if not messages:
        raise invalid("messages", "a list of one or more messages", messages)
    conversation = Conversation()
    for message in objects("messages", counted("messages", messages, MAX_MESSAGES)):
        role = message.choose("role", *_BLOCK_TYPES)
        if (content := message.require("content")) == []:
            content = ""  # Still a turn, or the assistant's before it would be continued.
        for block in _blocks(message.path("content"), content):
            _add(conversation, role, block)
    texts = _texts("system", system)
    kept = (text for text in texts if not text.startswith(_BILLING_HEADER) or "\n" in text.strip())
    return conversation.messages("\n".join(kept))


def _add(conversation: Conversation, role: str, block: JsonObject) -> None:
    match block.choose("type", *_BLOCK_TYPES[role]):
        case "text":
            conversation.add_text(role, _text(block))
        case "image":
            conversation.add_content(role, [_image(block)])
        case "thinking":
            text, signature = block.take("thinking", str, ""), block.take("signature", str, "")
            if signature and not text:
                text = unpack_reasoning(signature, block.path("signature"))
            conversation.add_reasoning(text)
        case "tool_use":
            block.require_neutral("caller", {"type": "direct"})
            call_id, name = block.require("id", str), block.require("name", str)
            conversation.add_call(call_id, name, block.require("input", Json))
        case "tool_result":
            pieces: list[Piece] = [
                _text(each) if each.choose("type", "text", "image") == "text" else _image(each)
                for each in _blocks(block.path("content"), block.take("content", default=""))
            ]
            status = block.choose("status", "completed", "failed", default="completed")
            # Templates have no place for this but the text.
            if block.take("is_error", bool) or status == "failed":
                first = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
                pieces.insert(0, f"Error: {first}")
            conversation.add_result(block.require("tool_use_id", str), pieces, block.path("tool_use_id"))


def _blocks(where: str, content: Any) -> Iterator[JsonObject]:
    if not isinstance(content, str | list):
        raise invalid(where, "a string or a list of blocks", content)
    return objects(where, [{"type": "text", "text": content}] if isinstance(content, str) else content)


def _texts(where: str, content: Any) -> Iterator[str]:
    for block in _blocks(where, content):
        block.choose("type", "text")
        yield _text(block)


def _image(block: JsonObject) -> ImageSource:
    source = JsonObject(block.path("source"), block.require("source"))
    if source.choose("type", "base64", "url") == "url":
        url = source.require("url", str)
    else:
        url = f"data:{source.choose('media_type', *_MEDIA_TYPES)};base64,{source.require('data', str)}"
    source.finish()
    return ImageSource(url, block.where)


def _text(block: JsonObject) -> str:
    block.require_neutral("citations", [])
    block.take("parsed_output")  # The anthropic package's own reading of the text.
    text: str = block.require("text", str)
    return text


class MessageRequest:
    def __init__(self, service: ModelService, fields: JsonFields) -> None:
        for name, neutral in _NEUTRAL_VALUES.items():
            fields.require_neutral(name, *neutral)
        take_metadata(fields)
        fields.take("cache_control", Json)  # We cache anyway.
        self.stream: bool = fields.take("stream", bool, False)
        self.cache_salt: str | None = fields.take("cache_salt", str)
        self.thinking_budget: int | None = None
        self.shows_thinking = True

        output = JsonObject("output_config", fields.take("output_config", default={}))
        guided = _constraint(output, fields)
        thinking = self._thinking(service, fields.take("thinking"))
        template_variables = _template_variables(
            service, thinking, output.choose("effort", *_EFFORTS, default="")
        )
        output.finish()

        self.names = {
            "stop": "stop_sequences",
            "guided_decoding": "output_config.format" if guided else "tools",
            "continue_final_message": "messages",
        }
        with field_names(self.names):
            self.params = SamplingParams(
                max_tokens=fields.take("max_tokens"),
                stop=fields.take("stop_sequences", list[str]),
                guided_decoding=guided,
                **take_sampling(fields),
            )
        messages = template_messages(fields.take("system", default=""), fields.require("messages"))
        if messages[-1:] == [{"role": "assistant", "content": ""}]:
            messages.pop()
        tools = counted("tools", fields.take("tools", default=[]), MAX_TOOLS)
        self.chat = ChatRequest(
            messages=placed_for_template(service, messages),
            tools=list(map(_tool, objects("tools", tools))),
            continue_final_message=bool(messages) and _is_prefill(messages[-1]),
            chat_template_kwargs=template_variables,
            **_tool_choice(JsonObject("tool_choice", fields.take("tool_choice", default={"type": "auto"}))),
        )
        fields.finish()

    def _thinking(self, service: ModelService, value: Any) -> str:
        """Off unless it is asked for, as at Anthropic, whose clients expect text in the first block."""
        if value is None:
            return "disabled"
        thinking = JsonObject("thinking", value)
        kind = thinking.choose("type", "adaptive", "enabled", "disabled")
        if kind == "disabled" and service.chat.has_reasoning and not has_reasoning_switch(service):
            message = "'thinking' turns reasoning off, but this model's chat template has no such switch."
            raise InvalidRequestError(message, "thinking")
        if kind == "enabled":
            budget = thinking.require("budget_tokens")
            self.thinking_budget = checked_integer("thinking.budget_tokens", budget, 1, MAX_COUNT)
        self.shows_thinking = thinking.choose("display", "summarized", "omitted", default="") != "omitted"
        thinking.finish()
        return kind


def _template_variables(service: ModelService, thinking: str, limit: str) -> dict[str, Any]:
    if not limit:
        return reasoning_switch(thinking != "disabled")
    effort = effort_within(service, limit)
    if effort is None or (thinking == "enabled" and effort.template_variables == reasoning_switch(False)):
        # On these very words, Claude Code asks again without it.
        raise InvalidRequestError("This model does not support the effort parameter.")
    return effort.template_variables | (reasoning_switch(False) if thinking == "disabled" else {})


def _is_prefill(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _constraint(output: JsonObject, fields: JsonFields) -> GuidedDecodingParams | None:
    if "format" in output:
        given = JsonObject(output.path("format"), output.take("format"))
        fields.require_neutral("output_format")
    elif (older := fields.take("output_format")) is not None:
        given = JsonObject("output_format", older)
    else:
        return None
    given.choose("type", "json_schema")
    schema = given.require("schema", Json)
    given.finish()
    return GuidedDecodingParams(json=schema)


def _tool(tool: JsonObject) -> Tool:
    tool.choose("type", "custom", default="custom")
    tool.require_neutral("allowed_callers", ["direct"])
    tool.require_neutral("defer_loading", False)
    tool.take("eager_input_streaming", bool)
    description = tool.take("description", str)
    if examples := tool.take("input_examples", list[Json]):
        description = (
            f"{description or ''}\nExample inputs: {msgspec.json.encode(examples).decode()}".lstrip()
        )
    return Tool(
        tool.require("name", str),
        description,
        tool.require("input_schema", Json),
        tool.take("strict", bool, False),
    )


def _tool_choice(choice: JsonObject) -> dict[str, Any]:
    kind = choice.choose("type", "auto", "any", "tool", "none")
    named = NamedTool(choice.require("name", str)) if kind == "tool" else None
    is_parallel = not choice.take("disable_parallel_tool_use", bool, False)
    choice.finish()
    return {
        "tool_choice": named or ("required" if kind == "any" else kind),
        "parallel_tool_calls": is_parallel,
    }
