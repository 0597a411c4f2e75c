"""A request to `/v1/responses`, in the service's terms."""

from collections.abc import Callable
from typing import Any

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.memory import Reservation
from tailrace.protocols.conversation import MAX_MESSAGES, Conversation, Json, counted
from tailrace.protocols.effort import EFFORTS, Effort, require_effort
from tailrace.protocols.http import MAX_BODY_BYTES, HttpError
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.json_object import JsonObject
from tailrace.protocols.metadata import take_metadata
from tailrace.protocols.offload import bytes_to_prepare
from tailrace.protocols.openai.responses.items import Tools, add_items, tool_choice
from tailrace.protocols.openai.responses.store import ResponseStore, not_stored
from tailrace.protocols.turn import placed_for_template, take_sampling
from tailrace.service import ChatRequest, ModelService
from tailrace.text.tools.definitions import MAX_TOOLS
from tailrace.types import MAX_COUNT, GuidedDecodingParams, SamplingParams, checked_integer, require_neutral

# The response repeats these. Each has its type and its default.
_ECHOED_FIELDS: dict[str, tuple[Any, Any]] = {
    "instructions": (str, None),
    "previous_response_id": (str, None),
    "max_output_tokens": (Any, None),
    "tools": (Any, []),
    "tool_choice": (Any, "auto"),
    "parallel_tool_calls": (bool, True),
    "reasoning": (Any, {}),
    "text": (Any, {"format": {"type": "text"}}),
    "store": (bool, True),
    # These describe the caller, or ask for what we do anyway.
    "user": (str, None),
    "safety_identifier": (str, None),
    "prompt_cache_key": (str, None),
    "max_tool_calls": (int, None),  # It counts only built-in tools.
}
# Features that we lack, each with the values that turn it off.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "conversation": (),
    "prompt": (),
    "context_management": ([],),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "service_tier": ("auto", "default"),
    "prompt_cache_retention": ("in_memory", "in-memory"),
    "stream_options": ({}, {"include_obfuscation": False}),
}
_PACKED_REASONING = "reasoning.encrypted_content"
# All but the first add to items that we never make.
_INCLUDABLE = (
    *(_PACKED_REASONING, "message.input_image.image_url", "computer_call_output.output.image_url"),
    *("web_search_call.results", "web_search_call.action.sources"),
    *("file_search_call.results", "code_interpreter_call.outputs"),
)


class ResponseRequest:
    def __init__(
        self, service: ModelService, fields: JsonFields, store: ResponseStore, memory: Reservation
    ) -> None:
        """`memory` grows to cover the work on what comes from the store, of which the body shows nothing."""
        self.recalled_bytes = 0

        def recall(size: int) -> None:
            self.recalled_bytes += size
            memory.resize(bytes_to_prepare(self.recalled_bytes))

        for name, neutral in _NEUTRAL_VALUES.items():
            fields.require_neutral(name, *neutral)
        fields.take("client_metadata", Json)  # Codex describes itself here.
        self.echo = echo = {name: fields.take(name, *how) for name, how in _ECHOED_FIELDS.items()}
        echo["metadata"] = take_metadata(fields, dict[str, str])
        self.stream: bool = fields.take("stream", bool, False)
        self.cache_salt: str | None = fields.take("cache_salt", str)
        include = fields.take("include", list[str], [])
        for each in include:
            require_neutral("include", each, *_INCLUDABLE)
        self.packs_reasoning = _PACKED_REASONING in include

        if (limit := echo["max_output_tokens"]) is not None:
            echo["max_output_tokens"] = limit = checked_integer("max_output_tokens", limit, 1, MAX_COUNT)
        if (calls := echo["max_tool_calls"]) is not None:
            checked_integer("max_tool_calls", calls, 0, MAX_COUNT)
        guided, purpose = _constraint(JsonObject("text", echo["text"]))
        self.params = SamplingParams(max_tokens=limit, guided_decoding=guided, **take_sampling(fields))
        self.names = {"messages": "input", "guided_decoding": "text.format" if guided else "tools"}

        previous_id = echo["previous_response_id"]
        items = fields.require("input") if previous_id is None else fields.take("input", default=[])
        fields.finish()
        self.conversation = Conversation() if previous_id is None else _continued(store, previous_id, recall)
        add_items(self.conversation, counted("input", items, MAX_MESSAGES), store, recall)
        self.tools = Tools(counted("tools", echo["tools"], MAX_TOOLS))
        if effort := _effort(service, JsonObject("reasoning", echo["reasoning"])):
            echo["reasoning"] = echo["reasoning"] | {"effort": effort.level}
        messages = self.conversation.messages("\n".join(filter(None, [echo["instructions"], purpose])))
        self.chat = ChatRequest(
            messages=placed_for_template(service, messages),
            tools=self.tools.flat,
            tool_choice=tool_choice(echo["tool_choice"]),
            parallel_tool_calls=echo["parallel_tool_calls"],
            chat_template_kwargs=effort.template_variables if effort else None,
        )


def _continued(store: ResponseStore, response_id: str, on_recall: Callable[[int], None]) -> Conversation:
    param = "previous_response_id"
    if (entry := store.get(response_id)) is None:
        raise HttpError(
            400, "previous_response_not_found", f"Response {not_stored(response_id)}", param=param
        )
    if len(entry.conversation) > MAX_BODY_BYTES:
        raise InvalidRequestError(f"The conversation so far is over {MAX_BODY_BYTES} bytes.", param)
    on_recall(len(entry.conversation))
    return msgspec.json.decode(entry.conversation, type=Conversation)


def _constraint(text: JsonObject) -> tuple[GuidedDecodingParams | None, str | None]:
    """With the format's description, which is meant for the model."""
    text.require_neutral("verbosity", "medium")
    given = JsonObject("text.format", text.take("format", default={"type": "text"}))
    text.finish()
    guided = description = None
    match given.choose("type", "text", "json_object", "json_schema"):
        case "json_object":
            guided = GuidedDecodingParams(json_object=True)
        case "json_schema":
            given.require("name", str)
            given.take("strict", bool)  # It is always enforced.
            description = given.take("description", str)
            guided = GuidedDecodingParams(json=given.require("schema", Json))
    given.finish()
    return guided, description


def _effort(service: ModelService, reasoning: JsonObject) -> Effort | None:
    has_reasoning = service.chat.has_reasoning
    limit = reasoning.choose("effort", *EFFORTS, default="")
    for name in "summary", "generate_summary":  # We make no summaries, which 'auto' allows.
        reasoning.require_neutral(name, "auto", *(() if has_reasoning else ("concise", "detailed")))
    reasoning.require_neutral("context", "auto")
    reasoning.require_neutral("mode", "standard")
    reasoning.finish()
    return require_effort(service, limit, "reasoning.effort") if limit else None
