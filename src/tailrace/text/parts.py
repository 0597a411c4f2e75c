"""The parts of a chat model's output, and a cursor for parsing text that is still being generated.

Each read is a generator that pauses until there is enough text to decide its result. A parser written with
them looks like one for a whole string, and does not depend on where the chunks end.
"""

import os
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import msgspec

Result = TypeVar("Result")
Read = Generator[None, None, Result]
Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")
_IN_STRING = re.compile(r'["\\]')
# `<` and a backtick are never JSON: they end a value that the model forgot to close.
_STRUCTURE = re.compile(r'["{}\[\]<`]')
_SCALAR = re.compile(r"[\w.+-]*")


class Text(msgspec.Struct, frozen=True):
    """A non-empty delta of the answer."""

    text: str


class Reasoning(msgspec.Struct, frozen=True):
    """A non-empty delta of the reasoning. Only in Harmony can it follow another kind of part."""

    text: str


class CallStart(msgspec.Struct, frozen=True):
    """A tool call begins. Indexes count from 0."""

    index: int
    id: str
    name: str


class CallArguments(msgspec.Struct, frozen=True):
    """A non-empty delta of the latest tool call's arguments. No other part comes between these.

    Together they form a JSON object, unless the output was truncated or an unconstrained model made an error.
    """

    index: int
    text: str


Part = Text | Reasoning | CallStart | CallArguments


def new_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._held: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def release(self) -> str:
        """Returns and clears the held text: all that was read without a sink since the last release."""
        held, self._held = "".join(self._held), []
        return held

    def attempt(self, read: Read[Result]) -> Read[Result]:
        """Runs a read, and goes back to where it began if its result is false."""
        start = len(self._held)
        if not (result := (yield from read)):
            self._rewind(start)
        return result

    def look(self, read: Read[Result]) -> Read[Result]:
        """Runs a read for its result alone, and goes back to where it began."""
        start = len(self._held)
        result = yield from read
        self._rewind(start)
        return result

    def unread(self) -> None:
        """Goes back to the start of the held text."""
        self._rewind(0)

    def ends_within(self, marker: str) -> Read[bool]:
        """Whether the output ends here, or after only a part of the marker."""
        while self._is_start_of(marker) and not self.ended:
            yield
        return self._is_start_of(marker)

    def peek(self) -> Read[str]:
        """Returns the next character, or an empty string at the end of the output."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def literal(self, *options: str) -> Read[str]:
        """Consumes and returns the first option that matches here, or returns an empty string."""
        for option in options:
            while self._is_start_of(option) and not self.ended:
                yield
            if self._text.startswith(option, self._at):
                return self._take(self._at + len(option))
        return ""

    def closer(self, marker: str) -> Read[None]:
        """Drops an optional closing marker and the spaces before it, even if the output ends inside it."""
        start = len(self._held)
        yield from self.spaces()
        if not (yield from self.literal(marker)):
            if not self._is_start_of(marker):
                return
            self._at = len(self._text)
        del self._held[start:]

    def run(self, pattern: re.Pattern[str]) -> Read[str]:
        """Consumes the longest match of `pattern`, which must be a repeated character class."""
        pieces = []
        while True:
            match = pattern.match(self._text, self._at)
            pieces.append(self._take(match.end() if match else self._at))
            if self._at < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def spaces(self) -> Read[str]:
        return self.run(_SPACES)

    def until(self, markers: Sequence[str], sink: Sink) -> Read[str]:
        """Sends text to `sink` up to the first marker, and returns that marker, or "" if none comes."""
        while not markers:
            self._take(len(self._text), sink)
            if self.ended:
                return ""
            yield
        whole = re.compile("|".join(map(re.escape, markers)))
        starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
        longest = max(map(len, markers))
        while not (match := whole.search(self._text, self._at)):
            text, end = self._text, len(self._text)
            if self.ended:
                self._take(end, sink)
                return ""
            nearby = range(max(self._at, end - longest), end)
            self._take(next((at for at in nearby if text[at:] in starts), end), sink)
            yield
        self._take(match.start(), sink)
        return self._take(match.end())

    def json_text(self) -> Read[str]:
        if (yield from self.peek()) not in ('"', "{", "["):
            return (yield from self.run(_SCALAR))
        start = len(self._held)
        yield from self.json_value()
        return "".join(self._held[start:])

    def json_value(self, sink: Sink | None = None) -> Read[None]:
        """Finds where a string, object or array ends, by its quotes and brackets alone."""
        depth, in_string = 0, False
        while (yield from self.peek()):
            match = (_IN_STRING if in_string else _STRUCTURE).search(self._text, self._at)
            if match is None or match[0] in "<`":
                self._take(match.start() if match else len(self._text), sink)
                if match:
                    return
                continue
            self._take(match.end(), sink)
            if match[0] == "\\":
                escaped = yield from self.peek()
                self._take(self._at + len(escaped), sink)
            elif match[0] == '"':
                in_string = not in_string
            else:
                depth += 1 if match[0] in "{[" else -1
            if not depth and not in_string:
                return

    def _rewind(self, start: int) -> None:
        if taken := "".join(self._held[start:]):
            del self._held[start:]
            if len(taken) <= self._at and self._text.startswith(taken, self._at - len(taken)):
                self._at -= len(taken)
            else:
                self._text, self._at = taken + self._text[self._at :], 0

    def _is_start_of(self, option: str) -> bool:
        return len(self._text) - self._at < len(option) and option.startswith(self._text[self._at :])

    def _take(self, end: int, sink: Sink | None = None) -> str:
        taken, self._at = self._text[self._at : end], end
        if taken:
            (sink or self._held.append)(taken)
        return taken
