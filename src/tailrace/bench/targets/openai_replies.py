"""Reads what a benchmark needs from an OpenAI-style reply, whole or streamed."""

from typing import Any

import msgspec

from tailrace.bench.errors import RequestFailedError
from tailrace.bench.load import Reply

_LONGEST_MESSAGE = 300


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def read_whole(body: bytes) -> Reply:
    chunk = _parse(body)
    return _reply(chunk.usage, [], [_text_of(choice) for choice in chunk.choices or ()])


class EventStream:
    """A body of server-sent events, fed in pieces of any size."""

    def __init__(self) -> None:
        self._partial_line = b""
        self._arrivals: list[float] = []
        self._texts: list[str] = []
        self._usage: _Usage | None = None
        self._finished = False

    def feed(self, piece: bytes, moment: float) -> None:
        *lines, self._partial_line = (self._partial_line + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                self._take(data, moment)

    def reply(self) -> Reply:
        if not self._finished:
            raise RequestFailedError("The stream ended before its last event.")
        return _reply(self._usage, self._arrivals, self._texts)

    def _take(self, data: bytes, moment: float) -> None:
        if data == b"[DONE]":
            self._finished = True
            return
        chunk = _parse(data)
        self._usage = chunk.usage or self._usage
        for choice in chunk.choices or ():
            self._finished = self._finished or bool(choice.finish_reason)
            if _holds_output(choice):
                self._arrivals.append(moment)
                self._texts.append(_text_of(choice))


def error_message(body: bytes) -> str:
    """The message of an error object, or else the start of the body."""
    try:
        value = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        value = body.decode(errors="replace")
    for key in "error", "message":
        value = value.get(key, value) if isinstance(value, dict) else value
    return " ".join(str(value).split())[:_LONGEST_MESSAGE]


def _parse(data: bytes) -> _Chunk:
    try:
        # A server may cut a character in two.
        chunk = _decode_chunk(data if data.isascii() else data.decode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise RequestFailedError(f"The reply is not in OpenAI's format: {error}.") from None
    if chunk.error:
        raise RequestFailedError(f"The server reported: {error_message(data)}")
    return chunk


def _holds_output(choice: _Choice) -> bool:
    if (delta := choice.delta) is not None:
        return bool(delta.content or delta.reasoning_content or delta.reasoning or delta.tool_calls)
    # A completion has no opening chunk, so an empty one before the end is a token without text.
    return bool(choice.text) or not choice.finish_reason


def _text_of(choice: _Choice) -> str:
    message = choice.delta or choice.message
    return (choice.text if message is None else message.content) or ""


def _reply(usage: _Usage | None, arrivals: list[float], texts: list[str]) -> Reply:
    if usage is None:
        raise RequestFailedError("The reply has no 'usage', so its tokens cannot be counted.")
    details = usage.prompt_tokens_details
    return Reply(
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        cached_tokens=None if details is None else details.cached_tokens,
        arrivals=arrivals,
        text="".join(texts),
    )
