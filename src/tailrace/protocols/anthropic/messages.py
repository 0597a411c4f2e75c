"""Anthropic's messages and content blocks, as a conversation."""

from collections.abc import Iterator
from typing import Any

from tailrace.protocols.conversation import MAX_MESSAGES, Conversation, Json, Piece, counted, unpack_reasoning
from tailrace.protocols.json_object import JsonObject, objects
from tailrace.service import ImageSource
from tailrace.types import invalid

_BLOCK_TYPES = {
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "tool_use"),
    "system": ("text",),
}
_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")
# Claude Code's first system block. It is not for the model, and as it varies it would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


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
