"""Splits a chat model's output into reasoning, answer and tool calls, as it arrives."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, Self

import msgspec

from tailrace.text.parts import CallArguments, CallStart, Cursor, Part, Read, Reasoning, Sink, Text
from tailrace.text.stream import Marker
from tailrace.text.tokenizer import Tokenizer
from tailrace.text.tools.formats import CallFormat, CallReader


class ReasoningStyle(msgspec.Struct, frozen=True):
    opener: str
    closer: str
    gap: str
    """The text that the model writes between the closing tag and its answer."""
    always: bool = False
    """Whether the output starts with reasoning even without an opening tag."""


STYLES = {
    "qwen3": ReasoningStyle("<think>", "</think>", "\n\n"),
    "deepseek-r1": ReasoningStyle("<think>", "</think>", "\n\n", always=True),
    "mistral": ReasoningStyle("[THINK]", "[/THINK]", ""),
}


class Thinking(msgspec.Struct, frozen=True):
    """Whether an output starts inside a reasoning block ("open"), or may start one ("optional")."""

    style: ReasoningStyle
    state: Literal["optional", "open"]

    def read(self, cursor: Cursor, sink: Sink) -> Read[None]:
        """Consumes the reasoning, if there is any, and leaves the cursor at the answer."""
        style = self.style
        opened = yield from cursor.literal(style.opener, f"\n{style.opener}")
        if not opened and self.state == "optional":
            return
        yield from cursor.literal("\n")
        yield from cursor.until(after_newlines(style.closer), sink)
        for character in style.gap:
            yield from cursor.literal(character)
        cursor.release()


def after_newlines(marker: str) -> tuple[str, ...]:
    """Returns the marker with and without leading newlines, which are formatting and not content."""
    return f"\n\n{marker}", f"\n{marker}", marker


def choose_style(name: str, tokenizer: Tokenizer) -> ReasoningStyle | None:
    if name != "auto":
        return STYLES.get(name)
    for style in STYLES["qwen3"], STYLES["mistral"]:
        if tokenizer.templates.mention(style.opener) or tokenizer.templates.mention(style.closer):
            return style
    return None


def thinking_after(style: ReasoningStyle, prompt: str, continued: str) -> Thinking | None:
    """Decides from the prompt whether the output starts in a reasoning block.

    Only the end of the prompt and the `continued` message count, since a user may quote a tag.
    """
    end = prompt.rstrip()
    if end.endswith(style.opener) or continued.rfind(style.opener) > continued.rfind(style.closer):
        return Thinking(style, "open")
    if end.endswith(style.closer) or continued:
        return None
    return Thinking(style, "open" if style.always else "optional")


class OutputParser:
    """The base of the streaming parsers, which treats all output as text.

    A parser gives the same reply however the text is divided among calls to `feed`.
    """

    @property
    def call_count(self) -> int:
        """The number of tool calls that have started so far."""
        return 0

    def watching(self, markers: Sequence[Marker]) -> Self:
        """Gives the parser the stream's list of marker tokens. Each is appended before its text is fed."""
        return self

    def feed(self, text: str) -> list[Part]:
        return [Text(text)] if text else []

    def finish(self) -> list[Part]:
        """Returns the parts that were held back."""
        return []


class ExpectedCalls(msgspec.Struct, frozen=True):
    format: CallFormat
    names: Collection[str]
    or_constrained_answer: bool = False
    """The output is either tool calls, or a guided answer that must be passed on unchanged."""
    enforced: bool = False
    """A grammar guarantees that only tool calls follow the start of one."""
    required: bool = False
    """The grammar also forbids text before the calls."""


class SplittingParser(OutputParser):
    def __init__(self, thinking: Thinking | None, expected: ExpectedCalls | None) -> None:
        # The generator must not refer to `self`: the cycle would keep an abandoned output in memory.
        self._cursor = cursor = Cursor()
        self._parts = parts = list[Part]()
        self._calls = CallReader(cursor, parts.append, expected.names if expected else ())
        self._reader = _read(cursor, parts, self._calls, thinking, expected)

    @property
    def call_count(self) -> int:
        return self._calls.count

    def feed(self, text: str) -> list[Part]:
        self._cursor.add(text)
        next(self._reader, None)
        parts = joined(self._parts)
        self._parts.clear()
        return parts

    def finish(self) -> list[Part]:
        self._cursor.ended = True
        return self.feed("")


def message_of(parts: Iterable[Part]) -> dict[str, Any]:
    """The assistant's message in OpenAI's form, with each call's arguments as the text that was written."""
    text: list[str] = []
    reasoning: list[str] = []
    calls: list[tuple[CallStart, list[str]]] = []
    for part in parts:
        if isinstance(part, CallStart):
            calls.append((part, []))
        elif isinstance(part, CallArguments):
            calls[-1][1].append(part.text)
        else:
            (text if isinstance(part, Text) else reasoning).append(part.text)
    message: dict[str, Any] = {"role": "assistant", "content": "".join(text) if text or not calls else None}
    if reasoning:
        message["reasoning_content"] = "".join(reasoning)
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": "".join(pieces)}}
            for call, pieces in calls
        ]
    return message


def _read(
    cursor: Cursor,
    parts: list[Part],
    calls: CallReader,
    thinking: Thinking | None,
    expected: ExpectedCalls | None,
) -> Read[None]:
    # Under a grammar, the remainder of a truncated tool call must not be reported as text.
    only_calls = bool(expected and expected.required)

    def emit_text(text: str) -> None:
        if text and not only_calls:
            parts.append(Text(text))

    if thinking:
        yield from thinking.read(cursor, lambda text: parts.append(Reasoning(text)))
    triggers = after_newlines(expected.format.trigger) if expected else ()
    if expected and expected.or_constrained_answer:
        if (yield from cursor.literal(expected.format.trigger)):
            only_calls = expected.enforced
            yield from expected.format.read(calls)
        else:
            triggers = ()
    elif expected and expected.format.unmarked:
        yield from cursor.spaces()
        only_calls |= expected.enforced and (yield from cursor.peek()) == "{"
        yield from calls.objects(unmarked=True)
    while expected and triggers:
        # Whitespace between and after calls is dropped. Other held text turned out not to be a call.
        yield from cursor.spaces()
        held = cursor.release()
        is_layout = not held.strip()
        if (yield from cursor.literal(expected.format.trigger)):
            emit_text("" if is_layout else held)
        else:
            emit_text("" if is_layout and calls.count and not (yield from cursor.peek()) else held)
            if not (yield from cursor.until(triggers, emit_text)):
                return
        only_calls = expected.enforced
        yield from expected.format.read(calls)
    yield from cursor.until((), emit_text)


def joined(parts: list[Part]) -> list[Part]:
    """Merges consecutive parts of one kind, so that a protocol sends one event for them."""
    if len(parts) < 2:
        return list(parts)
    runs: list[Part] = []
    for kind, group in itertools.groupby(parts, type):
        run = list(group)
        if kind is not CallStart:
            text = "".join(part.text for part in run if not isinstance(part, CallStart))
            run = [msgspec.structs.replace(run[0], text=text)]
        runs += run
    return runs
