"""Input and output items as a conversation."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Annotated, Any, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.conversation import Conversation, Piece, unpack_reasoning
from tailrace.protocols.custom_tools import arguments_for
from tailrace.protocols.effort import EffortLevel
from tailrace.protocols.http import MAX_BODY_BYTES
from tailrace.protocols.openai.responses.options import ReasoningUpdate, TextFormat, TextUpdate
from tailrace.protocols.openai.responses.store import ResponseStore, not_stored
from tailrace.protocols.openai.responses.tools import AnyTool, ToolList, flat_name
from tailrace.protocols.schemas import Extensible, Json, converter_for, unsupported
from tailrace.service.images.sources import DETAILS, ImageSource
from tailrace.types import invalid

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "compaction": "cmp",
}
_BEFORE_SUMMARY = "The conversation so far was replaced by this summary of it. Go on from where it ends."


class History(Conversation):
    """A conversation, and what its items have set for the turns after them."""

    added_tools: list[AnyTool] = msgspec.field(default_factory=list)
    effort: EffortLevel | None = None
    format: TextFormat | None = None

    def without_messages(self) -> "History":
        return History(added_tools=self.added_tools, effort=self.effort, format=self.format)


class _Replayed(Extensible, kw_only=True):
    """Clients send back what a reply said of an item or its text, and what their stream helpers added."""

    id: Any = None
    status: Any = None
    phase: Any = None
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None
    parsed_arguments: Any = None


class InputText(_Replayed, tag="input_text"):
    text: str


class OutputText(InputText, tag="output_text"):
    pass


class ReasoningText(InputText, tag="reasoning_text"):
    pass


class PlainReasoningText(InputText, tag="text"):
    pass


class SummaryText(InputText, tag="summary_text"):
    pass


class Refusal(_Replayed, tag="refusal"):
    refusal: str


class InputImage(_Replayed, tag="input_image"):
    image_url: str
    file_id: Annotated[Any, unsupported()] = None
    detail: Annotated[Any, unsupported(*DETAILS)] = None


class MessageItem(_Replayed, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[InputText | OutputText | Refusal | InputImage]
    # Chat's field, which as a client's own key would be lost without a word.
    tool_calls: Annotated[Any, unsupported([])] = None

    @classmethod
    def is_implied_by(cls, untagged: Json) -> bool:
        return not ItemReference.is_implied_by(untagged)


class ReasoningItem(_Replayed, tag="reasoning"):
    content: str | list[ReasoningText | PlainReasoningText] = ""
    summary: str | list[SummaryText] = ""
    encrypted_content: str | None = None


class _CallItem(_Replayed, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None
    caller: Annotated[Any, unsupported({"type": "direct"})] = None
    is_async: Annotated[Any, unsupported(False)] = msgspec.field(default=None, name="async")


class FunctionCallItem(_CallItem, tag="function_call"):
    arguments: str


class CustomCallItem(_CallItem, tag="custom_tool_call"):
    input: str


class FunctionOutputItem(_Replayed, tag="function_call_output"):
    call_id: str
    output: str | list[InputText | InputImage]
    caller: Annotated[Any, unsupported({"type": "direct"})] = None
    # These two are ignored, since the call has them too.
    name: str | None = None
    namespace: str | None = None


class CustomOutputItem(FunctionOutputItem, tag="custom_tool_call_output"):
    pass


class AdditionalTools(_Replayed, tag="additional_tools"):
    """Templates have one place for tools, so these join the request's own."""

    tools: ToolList
    role: Literal["developer"] = "developer"


class ConfigurationUpdate(_Replayed, tag="configuration_update"):
    reasoning: ReasoningUpdate = msgspec.field(default_factory=ReasoningUpdate)
    text: TextUpdate = msgspec.field(default_factory=TextUpdate)
    tools: Annotated[Any, unsupported()] = None


class TimeReminder(_Replayed, tag="current_time_reminder"):
    current_time: str


class CompactionTrigger(_Replayed, tag="compaction_trigger"):
    """As the last item, it asks for a summary of the conversation instead of a reply."""


class CompactionItem(_Replayed, tag="compaction"):
    encrypted_content: str


class ItemReference(Extensible, tag="item_reference"):
    id: str

    @classmethod
    def is_implied_by(cls, untagged: Json) -> bool:
        return untagged.get("id") is not None and untagged.get("role") is None


Item = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | FunctionOutputItem
    | CustomCallItem
    | CustomOutputItem
    | AdditionalTools
    | ConfigurationUpdate
    | TimeReminder
    | CompactionTrigger
    | CompactionItem
    | ItemReference
)

convert_item = converter_for(Item)


class _Output(msgspec.Struct):
    output: list[Json]


def item_id(kind: str, response_id: str, index: int) -> str:
    """The id contains its response's id, so the store needs no index of items."""
    return f"{_ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}_{index}"


def has_image(item: Item) -> bool:
    match item:
        case MessageItem(content=list(parts)) | FunctionOutputItem(output=list(parts)):
            return any(isinstance(part, InputImage) for part in parts)
    return False


def may_need_grammar(item: Item) -> bool:
    return isinstance(item, AdditionalTools | ConfigurationUpdate)


def add_items(
    history: History,
    items: Iterable[Item],
    store: ResponseStore,
    on_recall: Callable[[int], None] = lambda size: None,
) -> None:
    """`on_recall` is told the size of each item that comes from the store."""
    find = _finder(store, on_recall)
    for index, item in enumerate(items):
        where = f"input[{index}]"
        if isinstance(item, ItemReference):
            item = convert_item(where, find(item.id, f"{where}.id"))
        _add(history, where, item)


def _finder(store: ResponseStore, on_recall: Callable[[int], None]) -> Callable[[str, str], Json]:
    """Bounds the work that a small body of references can ask for."""
    size = 0

    @cache
    def output_of(response_id: str) -> dict[str, Json]:
        entry = store.get(response_id)
        items = msgspec.json.decode(entry.response, type=_Output).output if entry else []
        return {item["id"]: item for item in items}

    def find(wanted: str, param: str) -> Json:
        nonlocal size
        item = output_of("resp_" + wanted.partition("_")[2].rpartition("_")[0]).get(wanted)
        if item is None:
            raise InvalidRequestError(f"The item {not_stored(wanted)}", param)
        size += (item_size := len(msgspec.json.encode(item)))
        if size > MAX_BODY_BYTES:
            raise InvalidRequestError(f"The items referred to are over {MAX_BODY_BYTES} bytes.", "input")
        on_recall(item_size)
        return item

    return find


def _add(history: History, where: str, item: Item) -> None:
    match item:
        case MessageItem():
            history.add_content(item.role, _pieces(f"{where}.content", item.content, item.role == "user"))
        case ReasoningItem():
            history.add_reasoning(_reasoning(where, item))
        case FunctionCallItem():
            history.add_call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
        case CustomCallItem():
            history.add_call(item.call_id, flat_name(item.namespace, item.name), arguments_for(item.input))
        case FunctionOutputItem():
            pieces = _pieces(f"{where}.output", item.output, takes_images=True)
            history.add_result(item.call_id, pieces, f"{where}.call_id")
        case AdditionalTools():
            history.added_tools += filter(None, item.tools)
        case ConfigurationUpdate():
            history.effort = item.reasoning.effort or history.effort
            history.format = item.text.format or history.format
        case CompactionItem():
            summary = unpack_reasoning(item.encrypted_content, f"{where}.encrypted_content")
            history.add_content("user", [_BEFORE_SUMMARY, summary])
        case CompactionTrigger():
            raise InvalidRequestError(
                f"'{where}' is a compaction_trigger, which must be the last item.", where
            )
        case TimeReminder():
            history.add_text("system", f"The current time is {item.current_time}.")


def _reasoning(where: str, item: ReasoningItem) -> str:
    """The fullest form that the client kept."""
    if content := _text(item.content):
        return content
    if item.encrypted_content:
        return unpack_reasoning(item.encrypted_content, f"{where}.encrypted_content")
    return _text(item.summary)


def _text(content: str | Sequence[InputText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _pieces(
    where: str, content: str | Sequence[InputText | Refusal | InputImage], takes_images: bool
) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    pieces: list[Piece] = []
    for index, part in enumerate(content):
        if isinstance(part, InputText):
            pieces.append(part.text)
        elif isinstance(part, Refusal):
            pieces.append(part.refusal)
        elif takes_images:
            pieces.append(ImageSource(part.image_url, f"{where}[{index}]"))
        else:
            raise invalid(f"{where}[{index}].type", "'input_text' or 'output_text'", "input_image")
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return ["\n".join(texts)] if len(texts) == len(pieces) else pieces
