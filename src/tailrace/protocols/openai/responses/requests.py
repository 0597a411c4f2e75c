"""The schema of a request to `/v1/responses`, and its conversion to the service's terms."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.memory import Reservation
from tailrace.protocols.conversation import MAX_MESSAGES
from tailrace.protocols.effort import require_effort
from tailrace.protocols.http import MAX_BODY_BYTES, HttpError
from tailrace.protocols.offload import bytes_to_prepare
from tailrace.protocols.openai.responses.items import (
    CompactionTrigger,
    History,
    Item,
    MessageItem,
    add_items,
    has_image,
    may_need_grammar,
)
from tailrace.protocols.openai.responses.options import (
    JsonObjectText,
    JsonSchemaText,
    PlainText,
    ReasoningOptions,
    TextOptions,
)
from tailrace.protocols.openai.responses.store import ResponseStore, not_stored
from tailrace.protocols.openai.responses.tools import Choice, ToolList, Tools
from tailrace.protocols.openai.responses.truncation import truncated
from tailrace.protocols.requests import METADATA_LIMITS, GenerationRequest
from tailrace.protocols.schemas import Json, Schema, at_most, between, unsupported
from tailrace.protocols.turn import count_tokens, field_names
from tailrace.service import ChatRequest, ModelService
from tailrace.types import require_neutral

_PACKED_REASONING = "reasoning.encrypted_content"
# All but the first add to items that we never make.
_INCLUDABLE = (
    *(_PACKED_REASONING, "message.input_image.image_url", "computer_call_output.output.image_url"),
    *("web_search_call.results", "web_search_call.action.sources"),
    *("file_search_call.results", "code_interpreter_call.outputs"),
)
_SUMMARIZE = (
    "This conversation is about to be replaced by a summary of it. Write that summary, and call no tools. "
    "Say what was asked for, what has been done and found, and what is left to do. Keep the names, paths and "
    "values that are needed to go on."
)


class PromptCacheOptions(Schema):
    prewarm: bool = False
    """Fills the prefix cache and generates nothing."""
    mode: str | None = None
    ttl: str | None = None
    comparison_response_id: str | None = None


class BackgroundOptions(Schema):
    completion_window: str | None = None
    continuation_id: Annotated[Any, unsupported()] = None


class ImageOptions(Schema):
    context_compression: Annotated[Any, unsupported("auto", "disabled")] = None


class _EchoedFields(GenerationRequest, kw_only=True):
    """The response repeats the fields that are declared here."""

    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int | None, between(1)] = None
    tools: ToolList = msgspec.field(default_factory=list)
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    text: TextOptions = msgspec.field(default_factory=lambda: TextOptions(PlainText()))
    truncation: Literal["auto", "disabled"] = "disabled"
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
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    prompt_cache_options: PromptCacheOptions = msgspec.field(default_factory=PromptCacheOptions)

    # These cannot change the output.
    client_metadata: Json | None = None  # Codex describes itself here.
    access_programs: Json | None = None
    storage_routing: Json | None = None
    stream_options: Json | None = None
    service_tier: str | None = None
    prompt_cache_retention: str | None = None
    background_options: BackgroundOptions | None = None

    background: Annotated[Any, unsupported(False)] = None
    conversation: Annotated[Any, unsupported()] = None
    prompt: Annotated[Any, unsupported()] = None
    context_management: Annotated[Any, unsupported([])] = None
    moderation: Annotated[Any, unsupported()] = None
    personality: Annotated[Any, unsupported()] = None
    top_logprobs: Annotated[Any, unsupported(0)] = None
    image: ImageOptions | None = None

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
        return (
            any(self.tools)
            or isinstance(self.text.format, JsonObjectText | JsonSchemaText)
            or (isinstance(self.input, list) and any(map(may_need_grammar, self.input)))
        )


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

        previous_id, items = request.previous_response_id, request.input
        self.history = history = History() if previous_id is None else _continued(store, previous_id, recall)
        if isinstance(items, str):
            items = [MessageItem("user", items)]
        self.compacts = False
        if items and isinstance(items[-1], CompactionTrigger):
            self.compacts, items = True, [*items[:-1], MessageItem("user", _SUMMARIZE)]
        add_items(history, items or (), store, recall)

        text = TextOptions(history.format or request.text.format, request.text.verbosity)
        # Hosted tools are not repeated, which tells the client that the model did not have them.
        fields = msgspec.structs.asdict(request) | {"tools": list(filter(None, request.tools)), "text": text}
        self.echo: Json = msgspec.to_builtins({name: fields[name] for name in fields if name in _ECHOED})
        if self.compacts:
            text = TextOptions()  # A summary is prose, whatever form the answers have.
        self.packs_reasoning = _PACKED_REASONING in request.include
        self.only_prewarms = request.prompt_cache_options.prewarm
        guided, max_tokens = text.constraint(), 0 if self.only_prewarms else request.max_output_tokens
        self.params = request.sampling_params(max_tokens=max_tokens, guided_decoding=guided)
        self.names = {"messages": "input", "guided_decoding": "text.format" if guided else "tools"}

        variables = request.chat_template_kwargs
        if limit := history.effort or request.reasoning.effort:
            effort = require_effort(service, limit, "reasoning.effort")
            self.echo["reasoning"]["effort"] = effort.level
            variables = effort.template_variables | variables
        self.tools = Tools(request.tools, history.added_tools)
        shown, choice = self.tools.chosen("none" if self.compacts else request.tool_choice)

        def chat_of(messages: list[Json]) -> ChatRequest:
            return ChatRequest(
                messages=messages,
                tools=shown,
                tool_choice=choice,
                parallel_tool_calls=request.parallel_tool_calls,
                chat_template_kwargs=variables or None,
            )

        def count(messages: list[Json]) -> int:
            with field_names(self.names):
                return count_tokens(service, request, chat_of(messages), self.params)

        messages = history.messages("\n".join(filter(None, [request.instructions, *text.instructions()])))
        if request.reasoning.context == "current_turn":
            _drop_earlier_reasoning(messages)
        if request.truncation == "auto":
            messages = truncated(messages, count, _prompt_limit(service, request.max_output_tokens))
        self.chat = chat_of(messages)


def _continued(store: ResponseStore, response_id: str, on_recall: Callable[[int], None]) -> History:
    param = "previous_response_id"
    if (entry := store.get(response_id)) is None:
        raise HttpError(
            400, "previous_response_not_found", f"Response {not_stored(response_id)}", param=param
        )
    if len(entry.conversation) > MAX_BODY_BYTES:
        raise InvalidRequestError(f"The conversation so far is over {MAX_BODY_BYTES} bytes.", param)
    on_recall(len(entry.conversation))
    return msgspec.json.decode(entry.conversation, type=History)


def _drop_earlier_reasoning(messages: list[Json]) -> None:
    last_user = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
    for message in messages[:last_user]:
        message.pop("reasoning_content", None)


def _prompt_limit(service: ModelService, max_output_tokens: int | None) -> int:
    """Leaves room for the output, up to a quarter of the context: agents ask for more than they use."""
    context = service.info.max_seq_len
    return context - min(max_output_tokens or context, context // 4)
