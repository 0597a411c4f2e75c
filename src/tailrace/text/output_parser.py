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
    """What the model writes between the closer and its answer."""
    always: bool = False
    """The model reasons first even if nobody writes the opener."""


STYLES = {
    "qwen3": ReasoningStyle("<think>", "</think>", "\n\n"),
    "deepseek-r1": ReasoningStyle("<think>", "</think>", "\n\n", always=True),
    "mistral": ReasoningStyle("[THINK]", "[/THINK]", ""),
}


class Thinking(msgspec.Struct, frozen=True):
    """How one output begins."""

    style: ReasoningStyle
    state: Literal["optional", "open"]

    def read(self, cursor: Cursor, sink: Sink) -> Read[None]:
        """Takes the reasoning, if there is any, and leaves the cursor at the answer."""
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
    """The line breaks before a tag are layout, which the template puts back."""
    return f"\n\n{marker}", f"\n{marker}", marker


def choose_style(name: str, tokenizer: Tokenizer) -> ReasoningStyle | None:
    if name != "auto":
        return STYLES.get(name)
    for style in STYLES["qwen3"], STYLES["mistral"]:
        if tokenizer.templates.mention(style.opener) or tokenizer.templates.mention(style.closer):
            return style
    return None


def thinking_after(style: ReasoningStyle, prompt: str, continued: str) -> Thinking | None:
    """Only the prompt's end and the message being `continued` count: a user may well quote a tag."""
    end = prompt.rstrip()
    if end.endswith(style.opener) or continued.rfind(style.opener) > continued.rfind(style.closer):
        return Thinking(style, "open")
    if end.endswith(style.closer) or continued:
        return None
    return Thinking(style, "open" if style.always else "optional")


class OutputParser:
    """However the text is cut into feeds, the parts join to the same reply. This one finds only text."""

    @property
    def call_count(self) -> int:
        """Calls begun so far."""
        return 0

    def watching(self, markers: Sequence[Marker]) -> Self:
        """`markers` grows with the output, and has each before its text is fed."""
        return self

    def feed(self, text: str) -> list[Part]:
        return [Text(text)] if text else []

    def finish(self) -> list[Part]:
        """All that was held back."""
        return []


class ExpectedCalls(msgspec.Struct, frozen=True):
    format: CallFormat
    names: Collection[str]
    or_constrained_answer: bool = False
    """The output is either calls from the trigger on, or an answer that must come through unchanged."""
    enforced: bool = False
    """A grammar lets nothing but calls follow the start of one."""
    required: bool = False
    """It allows no text before them either."""


class SplittingParser(OutputParser):
    def __init__(self, thinking: Thinking | None, expected: ExpectedCalls | None) -> None:
        # The reader must not refer back to us, or an abandoned output would wait for the collector.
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
    # Under a grammar, what is left of a call that was cut short is no text.
    only_calls = bool(expected and expected.required)

    def say(text: str) -> None:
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
        # Spaces between and after calls are layout. Anything else still held was not a call after all.
        yield from cursor.spaces()
        held = cursor.release()
        is_layout = not held.strip()
        if (yield from cursor.literal(expected.format.trigger)):
            say("" if is_layout else held)
        else:
            say("" if is_layout and calls.count and not (yield from cursor.peek()) else held)
            if not (yield from cursor.until(triggers, say)):
                return
        only_calls = expected.enforced
        yield from expected.format.read(calls)
    yield from cursor.until((), say)


def joined(parts: list[Part]) -> list[Part]:
    """One part for each run of a kind, so that a protocol sends one event for it."""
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
