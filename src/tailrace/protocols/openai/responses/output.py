"""A response's output items, and the events that tell of them as they grow."""

from collections.abc import Iterator

from tailrace.protocols.conversation import Json, pack_reasoning
from tailrace.protocols.openai.responses.items import item_id
from tailrace.protocols.openai.responses.tools import Tools
from tailrace.service import CallStart, Part, Reasoning, Text

# For each type of item, what the events of its text are called.
_TEXT_NAMES = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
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

    def add(self, part: Part) -> Iterator[Json]:
        kind = self._item.get("type")
        match part:
            case CallStart():
                names = self._tools.called(part.name)
                yield from self._open("function_call", call_id=part.id, arguments="", **names)
                return
            case Text() if kind != "message":
                yield from self._open("message", role="assistant", content=[])
            case Reasoning() if kind != "reasoning":
                yield from self._open("reasoning", summary=[], content=[])
        self._pieces.append(part.text)
        yield self._text_event("delta", delta=part.text)

    def close(self, status: str = "completed") -> Iterator[Json]:
        if not self._item:
            return
        item, text = self._item | {"status": status}, "".join(self._pieces)
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._text_event("done", arguments=text, name=item["name"])
        else:
            item["content"] = [self._content(text)]
            yield self._text_event("done", text=text)
            yield self._event("content_part.done", content_index=0, part=self._content(text))
        if item["type"] == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = pack_reasoning(text)
        yield self._item_event("done", item)
        self.items.append(item)
        self._item, self._pieces = {}, []

    def _open(self, kind: str, **fields: object) -> Iterator[Json]:
        yield from self.close()
        own_id = item_id(kind, self._response_id, len(self.items))
        self._item = {"id": own_id, "type": kind, "status": "in_progress", **fields}
        yield self._item_event("added", self._item)
        if kind != "function_call":
            yield self._event("content_part.added", content_index=0, part=self._content(""))

    def _content(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _item_event(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": len(self.items), "item": item}

    def _text_event(self, stage: str, **fields: object) -> Json:
        kind = self._item["type"]
        if kind != "function_call":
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
