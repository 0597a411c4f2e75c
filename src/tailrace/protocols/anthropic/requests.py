"""A request to `/v1/messages`, in the service's terms."""

from typing import Any

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.anthropic.messages import template_messages
from tailrace.protocols.conversation import Json, counted
from tailrace.protocols.effort import effort_within
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.json_object import JsonObject, objects
from tailrace.protocols.metadata import take_metadata
from tailrace.protocols.probes import has_reasoning_switch, reasoning_switch
from tailrace.protocols.turn import field_names, placed_for_template, take_sampling
from tailrace.service import ChatRequest, ModelService, NamedTool, Tool
from tailrace.text.tools.definitions import MAX_TOOLS
from tailrace.types import MAX_COUNT, GuidedDecodingParams, SamplingParams, checked_integer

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
