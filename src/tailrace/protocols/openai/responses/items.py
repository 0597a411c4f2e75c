"""Input and output items as a conversation, and function tools."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Annotated, Any, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.conversation import Conversation, Piece, unpack_reasoning
from tailrace.protocols.http import MAX_BODY_BYTES
from tailrace.protocols.openai.responses.store import ResponseStore, not_stored
from tailrace.protocols.schemas import Cacheable, Json, converter_for, unsupported
from tailrace.service import Tool
from tailrace.service.images.sources import DETAILS, ImageSource
from tailrace.types import invalid

MAX_NAMESPACE_LENGTH = 128

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class FunctionTool(Cacheable, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    allowed_callers: Annotated[Any, unsupported(["direct"])] = None
    defer_loading: Annotated[Any, unsupported(False)] = None
    is_async: Annotated[Any, unsupported(False)] = msgspec.field(default=None, name="async")


class NamespaceTool(Cacheable, tag="namespace"):
    name: str
    description: str
    tools: list[FunctionTool]


class _Replayed(Cacheable, kw_only=True):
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


class InputImage(_Replayed, tag="input_image"):
    image_url: str
    file_id: Annotated[Any, unsupported()] = None
    detail: Annotated[Any, unsupported(*DETAILS)] = None


class MessageItem(_Replayed, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[InputText | OutputText | InputImage]

    @classmethod
    def is_implied_by(cls, untagged: Json) -> bool:
        return not ItemReference.is_implied_by(untagged)


class ReasoningItem(_Replayed, tag="reasoning"):
    content: str | list[ReasoningText | PlainReasoningText] = ""
    summary: str | list[SummaryText] = ""
    encrypted_content: str | None = None


class FunctionCallItem(_Replayed, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None
    caller: Annotated[Any, unsupported({"type": "direct"})] = None


class FunctionOutputItem(_Replayed, tag="function_call_output"):
    call_id: str
    output: str | list[InputText | InputImage]
    caller: Annotated[Any, unsupported({"type": "direct"})] = None
    # These two are ignored, since the call has them too.
    name: str | None = None
    namespace: str | None = None


class ItemReference(Cacheable, tag="item_reference"):
    id: str

    @classmethod
    def is_implied_by(cls, untagged: Json) -> bool:
        return untagged.get("id") is not None and untagged.get("role") is None


Item = MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem | ItemReference

convert_item = converter_for(Item)


class Tools:
    """Templates know no namespaces, so the model sees each function of one under a longer name."""

    def __init__(self, tools: Sequence[FunctionTool | NamespaceTool]) -> None:
        self.flat: list[Tool] = []
        self._namespaced: dict[str, Json] = {}
        for index, tool in enumerate(tools):
            where = f"tools[{index}]"
            if isinstance(tool, FunctionTool):
                self._add(where, tool)
                continue
            _require_name(where, tool.name)
            for position, member in enumerate(tool.tools):
                # The namespace is described once, because a copy for each member could be huge.
                self._add(
                    f"{where}.tools[{position}]", member, tool.name, "" if position else tool.description
                )

    def called(self, name: str) -> Json:
        """The fields that name the function in a call."""
        return self._namespaced.get(name, {"name": name})

    def _add(self, where: str, tool: FunctionTool, namespace: str | None = None, preface: str = "") -> None:
        _require_name(where, tool.name)
        name = flat_name(namespace, tool.name)
        description = f"{preface}\n{tool.description or ''}".strip() or None
        self.flat.append(Tool(name, description, tool.parameters, bool(tool.strict)))
        if namespace:
            self._namespaced[name] = {"name": tool.name, "namespace": namespace}


def _require_name(where: str, name: str) -> None:
    """The service sees only the joined name, where an empty half would pass."""
    if not name:
        raise invalid(f"{where}.name", "a name", name)


def flat_name(namespace: str | None, name: str) -> str:
    if namespace and len(namespace) > MAX_NAMESPACE_LENGTH:
        raise invalid("namespace", f"at most {MAX_NAMESPACE_LENGTH} characters", namespace)
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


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


def add_items(
    conversation: Conversation,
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
        _add(conversation, where, item)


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


def _add(conversation: Conversation, where: str, item: Item) -> None:
    match item:
        case MessageItem():
            # Templates know "developer" by its older name, and some drop a role that they do not know.
            role = "system" if item.role == "developer" else item.role
            conversation.add_content(role, _pieces(f"{where}.content", item.content, role == "user"))
        case ReasoningItem():
            conversation.add_reasoning(_reasoning(where, item))
        case FunctionCallItem():
            conversation.add_call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
        case FunctionOutputItem():
            pieces = _pieces(f"{where}.output", item.output, takes_images=True)
            conversation.add_result(item.call_id, pieces, f"{where}.call_id")


def _reasoning(where: str, item: ReasoningItem) -> str:
    """The fullest form that the client kept."""
    if content := _text(item.content):
        return content
    if item.encrypted_content:
        return unpack_reasoning(item.encrypted_content, f"{where}.encrypted_content")
    return _text(item.summary)


def _text(content: str | Sequence[InputText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _pieces(where: str, content: str | Sequence[InputText | InputImage], takes_images: bool) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    pieces: list[Piece] = []
    for index, part in enumerate(content):
        if isinstance(part, InputText):
            pieces.append(part.text)
        elif takes_images:
            pieces.append(ImageSource(part.image_url, f"{where}[{index}]"))
        else:
            raise invalid(f"{where}[{index}].type", "'input_text' or 'output_text'", "input_image")
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return ["\n".join(texts)] if len(texts) == len(pieces) else pieces
