"""Splits a chat model's output into reasoning, answer and tool calls, as it arrives."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec

from tailrace.text.parts import CallArguments, CallStart, Cursor, Part, Read, Reasoning, Text
from tailrace.text.reasoning import AnswerFrame, Thinking, after_newlines
from tailrace.text.stream import Marker
from tailrace.text.syntax import NAME, match, match_loosely, through_first_tag
from tailrace.text.tools.formats import CallFormat
from tailrace.text.tools.reader import CallReader
from tailrace.text.tools.values import Schema

_NO_FRAME = AnswerFrame()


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
    schemas: Mapping[str, Schema]
    """The schema of each tool's arguments, by the tool's name."""
    or_constrained_answer: bool = False
    """The output is either tool calls, or a guided answer that must be passed on unchanged."""
    enforced: bool = False
    """A grammar guarantees that only tool calls follow the start of one."""
    required: bool = False
    """The grammar also forbids text before the calls."""


class SplittingParser(OutputParser):
    def __init__(
        self, thinking: Thinking | None, expected: ExpectedCalls | None, frame: AnswerFrame = _NO_FRAME
    ) -> None:
        # The generator must not refer to `self`: the cycle would keep an abandoned output in memory.
        self._cursor = cursor = Cursor()
        self._parts = parts = list[Part]()
        self._calls = CallReader(cursor, parts.append, expected.schemas if expected else {})
        self._reader = _Turn(cursor, parts.append, self._calls, expected, frame).read(thinking)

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


class _Turn:
    """Reads one output: the reasoning, and then text and calls in any order."""

    def __init__(
        self,
        cursor: Cursor,
        emit: Callable[[Part], None],
        calls: CallReader,
        expected: ExpectedCalls | None,
        frame: AnswerFrame,
    ) -> None:
        self._cursor = cursor
        self._emit = emit
        self._calls = calls
        self._expected = expected
        self._frame = frame
        self._only_calls = bool(expected and expected.required)
        """Under a grammar, the remainder of a truncated tool call must not be reported as text."""

    def read(self, thinking: Thinking | None) -> Read[None]:
        cursor, expected, frame = self._cursor, self._expected, self._frame
        if thinking:
            yield from thinking.read(cursor, lambda text: self._emit(Reasoning(text)))
        is_framed = bool(frame.opening) and (yield from cursor.attempt(match(cursor, frame.opening)))
        cursor.release()
        if expected and not is_framed:
            yield from cursor.attempt(self._unmarked_calls(expected))
        # A constrained answer is passed on unchanged, even if it quotes a call.
        is_constrained = expected is not None and expected.or_constrained_answer
        form = expected.format if expected and not is_constrained else None
        starts = [frame.closing, *((form.trigger, form.bridge, self._bare_head(form)) if form else ())]
        markers = [
            each for start in starts if start.strip() for each in after_newlines(through_first_tag(start))
        ]
        is_at_marker = False
        while True:
            may_call = not (is_constrained and is_at_marker)
            if expected and may_call and (yield from cursor.attempt(self._marked_calls(expected))):
                is_at_marker = False
                continue
            if (self._calls.count or frame.closing) and (yield from cursor.attempt(self._end())):
                return
            if is_at_marker:
                yield from cursor.literal((yield from cursor.peek()))
                self._text(cursor.release())
            if not (yield from cursor.until(markers, self._text)):
                return
            cursor.unread()
            is_at_marker = True

    def _text(self, text: str) -> None:
        if text and not self._only_calls:
            self._emit(Text(text))

    def _unmarked_calls(self, expected: ExpectedCalls) -> Read[bool]:
        form, cursor = expected.format, self._cursor
        if not form.starts_bare(beside_answer=expected.or_constrained_answer):
            return False
        if expected.enforced and not expected.or_constrained_answer:
            yield from cursor.spaces()
            self._only_calls |= (
                bool(self._frame.opening) or (yield from cursor.peek()) == form.first_character
            )
        return (yield from self._calls.section(form, unmarked=True))

    def _marked_calls(self, expected: ExpectedCalls) -> Read[bool]:
        """Whitespace before calls is formatting, and is dropped with them."""
        form, cursor = expected.format, self._cursor
        if not form.trigger:
            return False
        yield from cursor.attempt(match(cursor, form.bridge))
        yield from cursor.spaces()
        if (yield from cursor.literal(form.trigger)):
            self._only_calls |= expected.enforced
            return (yield from self._calls.section(form))
        return bool(self._bare_head(form)) and (yield from self._calls.section(form, unmarked=True))

    def _bare_head(self, form: CallFormat) -> str:
        """Models leave out the tag around a call that has a tag of its own, such as `<function=NAME>`."""
        head = form.head.partition(NAME)[0].strip()
        is_free = self._expected is not None and not self._expected.enforced
        return head if is_free and form.keyed and not form.lead and head.startswith("<") else ""

    def _end(self) -> Read[bool]:
        """Whether no more than the answer's closing is left, or whitespace after a call."""
        cursor, closing = self._cursor, self._frame.closing
        if not self._calls.count and not (yield from cursor.look(match(cursor, through_first_tag(closing)))):
            return False
        yield from match_loosely(cursor, closing)
        yield from cursor.spaces()
        return not (yield from cursor.peek())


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
