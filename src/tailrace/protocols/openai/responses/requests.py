"""The schema of a request to `/v1/responses`, and its conversion to the service's terms."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.memory import Reservation
from tailrace.protocols.conversation import MAX_MESSAGES, Conversation
from tailrace.protocols.effort import Effort, EffortLevel, require_effort
from tailrace.protocols.http import MAX_BODY_BYTES, HttpError
from tailrace.protocols.offload import bytes_to_prepare
from tailrace.protocols.openai.responses.items import (
    FunctionTool,
    Item,
    MessageItem,
    NamespaceTool,
    Tools,
    add_items,
    has_image,
)
from tailrace.protocols.openai.responses.store import ResponseStore, not_stored
from tailrace.protocols.requests import METADATA_LIMITS, GenerationRequest
from tailrace.protocols.schemas import Cacheable, Json, at_most, between, unsupported
from tailrace.protocols.turn import placed_for_template
from tailrace.service import ChatRequest, ModelService, NamedTool
from tailrace.text.tools.definitions import MAX_TOOLS
from tailrace.types import GuidedDecodingParams, require_neutral

_PACKED_REASONING = "reasoning.encrypted_content"
# All but the first add to items that we never make.
_INCLUDABLE = (
    *(_PACKED_REASONING, "message.input_image.image_url", "computer_call_output.output.image_url"),
    *("web_search_call.results", "web_search_call.action.sources"),
    *("file_search_call.results", "code_interpreter_call.outputs"),
)


class PlainText(Cacheable, tag="text"):
    pass


class JsonObjectText(Cacheable, tag="json_object"):
    pass


class JsonSchemaText(Cacheable, tag="json_schema"):
    """The schema is always enforced, whatever `strict` says. The description is shown to the model."""

    name: str
    schema: Json
    description: str | None = None
    strict: bool | None = None


class TextOptions(Cacheable):
    format: PlainText | JsonObjectText | JsonSchemaText | None = None
    verbosity: Annotated[Any, unsupported("medium")] = None


class ReasoningOptions(Cacheable):
    effort: EffortLevel | None = None
    summary: Annotated[Any, unsupported("auto", "concise", "detailed")] = None
    generate_summary: Annotated[Any, unsupported("auto", "concise", "detailed")] = None
    context: Annotated[Any, unsupported("auto")] = None
    mode: Annotated[Any, unsupported("standard")] = None


class NamedFunction(Cacheable, tag="function"):
    name: str


class _EchoedFields(GenerationRequest, kw_only=True):
    """The response repeats the fields that are declared here."""

    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int | None, between(1)] = None
    tools: Annotated[list[FunctionTool | NamespaceTool], at_most(MAX_TOOLS)] = msgspec.field(
        default_factory=list
    )
    tool_choice: Literal["none", "auto", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    text: TextOptions = msgspec.field(default_factory=lambda: TextOptions(PlainText()))
    store: bool = True
    # These describe the caller, or ask for what we do anyway.
    metadata: Annotated[dict[str, str], METADATA_LIMITS] = msgspec.field(default_factory=dict)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    max_tool_calls: Annotated[int | None, between(0)] = None  # It counts only built-in tools.


_ECHOED = frozenset(_EchoedFields.__struct_fields__) - frozenset(GenerationRequest.__struct_fields__)


class ResponsesRequest(_EchoedFields):
    """`input` is required unless there is a `previous_response_id`."""

    input: Annotated[str | list[Item] | None, at_most(MAX_MESSAGES)] = None
    include: list[str] = msgspec.field(default_factory=list)
    client_metadata: Json | None = None  # Codex describes itself here.

    background: Annotated[Any, unsupported(False)] = None
    conversation: Annotated[Any, unsupported()] = None
    prompt: Annotated[Any, unsupported()] = None
    context_management: Annotated[Any, unsupported([])] = None
    truncation: Annotated[Any, unsupported("disabled")] = None
    top_logprobs: Annotated[Any, unsupported(0)] = None
    service_tier: Annotated[Any, unsupported("auto", "default")] = None
    prompt_cache_retention: Annotated[Any, unsupported("in_memory", "in-memory")] = None
    stream_options: Annotated[Any, unsupported({}, {"include_obfuscation": False})] = None

    may_recall: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for each in self.include:
            require_neutral("include", each, *_INCLUDABLE)
        if self.input is None and self.previous_response_id is None:
            raise InvalidRequestError("'input' is required.", "input")

    @property
    def has_images(self) -> bool:
        return isinstance(self.input, list) and any(map(has_image, self.input))

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools) or isinstance(self.text.format, JsonObjectText | JsonSchemaText)


class ResponseTurn:
    """A request in the service's terms, with what it recalls from the store."""

    def __init__(
        self, service: ModelService, request: ResponsesRequest, store: ResponseStore, memory: Reservation
    ) -> None:
        """`memory` grows to cover the work on what comes from the store, of which the body shows nothing."""
        self.recalled_bytes = 0

        def recall(size: int) -> None:
            self.recalled_bytes += size
            memory.resize(bytes_to_prepare(self.recalled_bytes))

        fields = msgspec.structs.asdict(request)
        self.echo: Json = msgspec.to_builtins({name: fields[name] for name in fields if name in _ECHOED})
        self.packs_reasoning = _PACKED_REASONING in request.include
        guided, purpose = _constraint(request.text)
        self.params = request.sampling_params(max_tokens=request.max_output_tokens, guided_decoding=guided)
        self.names = {"messages": "input", "guided_decoding": "text.format" if guided else "tools"}

        previous_id, items = request.previous_response_id, request.input
        self.conversation = Conversation() if previous_id is None else _continued(store, previous_id, recall)
        if isinstance(items, str):
            items = [MessageItem("user", items)]
        add_items(self.conversation, items or (), store, recall)
        self.tools = Tools(request.tools)
        if effort := _effort(service, request.reasoning):
            self.echo["reasoning"]["effort"] = effort.level
        messages = self.conversation.messages("\n".join(filter(None, [request.instructions, purpose])))
        choice = request.tool_choice
        self.chat = ChatRequest(
            messages=placed_for_template(service, messages),
            tools=self.tools.flat,
            tool_choice=NamedTool(choice.name) if isinstance(choice, NamedFunction) else choice,
            parallel_tool_calls=request.parallel_tool_calls,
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


def _constraint(text: TextOptions) -> tuple[GuidedDecodingParams | None, str | None]:
    """The constraint, and the format's description, which is meant for the model."""
    match text.format:
        case JsonObjectText():
            return GuidedDecodingParams(json_object=True), None
        case JsonSchemaText(schema=schema, description=description):
            return GuidedDecodingParams(json=schema), description
    return None, None


def _effort(service: ModelService, reasoning: ReasoningOptions) -> Effort | None:
    if service.chat.has_reasoning:  # We make no summaries, which only 'auto' allows.
        require_neutral("reasoning.summary", reasoning.summary, "auto")
        require_neutral("reasoning.generate_summary", reasoning.generate_summary, "auto")
    return require_effort(service, reasoning.effort, "reasoning.effort") if reasoning.effort else None
