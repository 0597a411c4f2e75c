"""A response's output items, and the events that build them."""

from collections.abc import Iterator

from tailrace.protocols.conversation import pack_reasoning
from tailrace.protocols.custom_tools import InputDecoder
from tailrace.protocols.openai.responses.items import item_id
from tailrace.protocols.openai.responses.tools import Tools
from tailrace.protocols.schemas import Json
from tailrace.service import CallStart, Part, Reasoning, Text

# For each type of item, what the events of its text are called.
_TEXT_NAMES = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class Output:
    def __init__(self, response_id: str, tools: Tools, packs_reasoning: bool) -> None:
        self.items: list[Json] = []
        """Those that are done."""
        self._response_id = response_id
        self._tools = tools
        self._packs_reasoning = packs_reasoning
        self._item: Json = {}
        """The open item, as it began. Its text so far is in `_pieces`."""
        self._pieces: list[str] = []
        self._decoder: InputDecoder | None = None
        """Set while the open item is a call of a custom tool."""

    def add(self, part: Part) -> Iterator[Json]:
        kind = self._item.get("type")
        match part:
            case CallStart():
                called = self._tools.called(part.name)
                if called.is_custom:
                    yield from self._open("custom_tool_call", call_id=part.id, input="", **called.names)
                    self._decoder = InputDecoder()
                else:
                    yield from self._open("function_call", call_id=part.id, arguments="", **called.names)
                return
            case Text() if kind != "message":
                yield from self._open("message", role="assistant", content=[])
            case Reasoning() if kind != "reasoning":
                yield from self._open("reasoning", summary=[], content=[])
        yield from self._extend(self._decoder.feed(part.text) if self._decoder else part.text)

    def close(self, status: str = "completed") -> Iterator[Json]:
        if not self._item:
            return
        if self._decoder:
            yield from self._extend(self._decoder.finish())
        item, text = self._item | {"status": status}, "".join(self._pieces)
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._text_event("done", arguments=text, name=item["name"])
        elif item["type"] == "custom_tool_call":
            item["input"] = text
            yield self._text_event("done", input=text)
        else:
            item["content"] = [self._content(text)]
            yield self._text_event("done", text=text)
            yield self._event("content_part.done", content_index=0, part=self._content(text))
        if item["type"] == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = pack_reasoning(text)
        yield self._item_event("done", item)
        self.items.append(item)
        self._item, self._pieces, self._decoder = {}, [], None

    def _extend(self, text: str) -> Iterator[Json]:
        if text:
            self._pieces.append(text)
            yield self._text_event("delta", delta=text)

    def _open(self, kind: str, **fields: object) -> Iterator[Json]:
        yield from self.close()
        own_id = item_id(kind, self._response_id, len(self.items))
        self._item = {"id": own_id, "type": kind, "status": "in_progress", **fields}
        yield self._item_event("added", self._item)
        if "content" in self._item:
            yield self._event("content_part.added", content_index=0, part=self._content(""))

    def _content(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _item_event(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": len(self.items), "item": item}

    def _text_event(self, stage: str, **fields: object) -> Json:
        kind = self._item["type"]
        if "content" in self._item:
            fields["content_index"] = 0
        if kind == "message":
            fields["logprobs"] = []
        return self._event(f"{_TEXT_NAMES[kind]}.{stage}", **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {
            "type": f"response.{name}",
            "item_id": self._item["id"],
            "output_index": len(self.items),
            **fields,
        }


class Compaction(Output):
    """The output of a request for a summary: one item, which the client sends back without reading it."""

    def add(self, part: Part) -> Iterator[Json]:
        if not self._item:
            own_id = item_id("compaction", self._response_id, 0)
            self._item = {"id": own_id, "type": "compaction", "encrypted_content": ""}
            yield self._item_event("added", self._item)
        if isinstance(part, Text):
            self._pieces.append(part.text)
        yield self._event("compaction.compacting")

    def close(self, status: str = "completed") -> Iterator[Json]:
        # An empty summary would erase the conversation, so the client gets none.
        if self._pieces:
            item = self._item | {"encrypted_content": pack_reasoning("".join(self._pieces))}
            yield self._item_event("done", item)
            self.items.append(item)
