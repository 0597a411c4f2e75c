"""Parses Harmony output into reasoning, text and tool calls. A marker counts only as its own token."""

import re
from collections.abc import Sequence
from typing import Self

from tailrace.text.harmony.tokens import CHANNEL, CONSTRAIN, MESSAGE, NAMESPACE, START, Opening
from tailrace.text.output_parser import OutputParser, joined
from tailrace.text.parts import CallArguments, CallStart, Part, Reasoning, Text, new_call_id
from tailrace.text.stream import Marker
from tailrace.text.tools.definitions import NAME_CHARACTER

_RECIPIENT = re.compile(rf"\bto=({NAME_CHARACTER}+)")
_ROLE = re.compile(rf"{re.escape(START)}\s*(?!to=)({NAME_CHARACTER}+)")
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")
_NOT_TOOLS = ("assistant", "user", "all")
_BETWEEN_MESSAGES = "\n\n"

_Kind = type[Text] | type[Reasoning] | type[CallArguments]


class HarmonyParser(OutputParser):
    def __init__(self, opening: Opening, *, has_tools: bool, splits_reasoning: bool) -> None:
        self._has_tools = has_tools
        self._reasoning_kind: _Kind = Reasoning if splits_reasoning else Text
        self._markers: Sequence[Marker] = ()
        self._markers_read = 0
        self._fed = 0
        self._read = 0
        """Characters consumed. This is ahead of `_fed` while a stop string holds back part of a marker."""
        self._header: list[str] = []
        self._header_has_markers = False
        self._kind: _Kind | None = {"analysis": self._reasoning_kind, "final": Text}.get(opening)
        """The kind of the current message, or None while its header is being read."""
        self._is_empty = True
        self._kinds_emitted: set[_Kind] = set()
        self._calls = 0
        self._parts: list[Part] = []

    @property
    def call_count(self) -> int:
        return self._calls

    def watching(self, markers: Sequence[Marker]) -> Self:
        self._markers = markers
        return self

    def feed(self, text: str) -> list[Part]:
        offset, self._fed = self._fed, self._fed + len(text)
        while self._markers_read < len(self._markers):
            start, marker = self._markers[self._markers_read]
            if start >= self._fed:
                break
            self._add(text[self._read - offset : start - offset])
            self._mark(marker)
            self._markers_read += 1
            self._read = start + len(marker)
        self._add(text[self._read - offset :])
        self._read = max(self._read, self._fed)
        return self._take_parts()

    def finish(self) -> list[Part]:
        self._close()
        return self._take_parts()

    def _take_parts(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return joined(parts)

    def _add(self, text: str) -> None:
        if not text:
            return
        if self._kind is None:
            self._header.append(text)
        elif self._kind is CallArguments:
            self._parts.append(CallArguments(self._calls - 1, text))
        else:
            text = _BETWEEN_MESSAGES + text if self._is_empty and self._kind in self._kinds_emitted else text
            self._parts.append(Text(text) if self._kind is Text else Reasoning(text))
            self._kinds_emitted.add(self._kind)
        self._is_empty = False

    def _mark(self, marker: str) -> None:
        in_header = self._kind is None
        if marker == MESSAGE:
            if in_header:
                self._open()
        elif marker == CONSTRAIN and not in_header:
            pass
        elif marker in (START, CHANNEL, CONSTRAIN):
            # A model may go on to its next header without ending the message.
            if marker == START or not in_header:
                self._close()
            self._header.append(marker)
            self._header_has_markers = True
        else:
            self._close()

    def _open(self) -> None:
        header = "".join(self._header)
        role, recipient = _ROLE.match(header), _RECIPIENT.search(header)
        name = recipient[1].removeprefix(NAMESPACE) if recipient and recipient[1] not in _NOT_TOOLS else ""
        if (role and role[1] != "assistant") or (name and not self._has_tools):
            # A message in another role, or a call when the request has no tools, counts as reasoning.
            self._kind = self._reasoning_kind
        elif name:
            self._parts.append(CallStart(self._calls, new_call_id(), name))
            self._calls += 1
            self._kind = CallArguments
        else:
            self._kind = self._reasoning_kind if _ANALYSIS.search(header) else Text
        self._is_empty = True

    def _close(self) -> None:
        if self._kind is CallArguments and self._is_empty:
            self._add("{}")
        elif self._kind is None and not self._header_has_markers:
            # If the model wrote no header at all, its text is the answer.
            text = "".join(self._header)
            if not "to=".startswith(text.lstrip()[:3]):
                self._kind, self._is_empty = Text, True
                self._add(text)
        self._kind, self._header, self._header_has_markers = None, [], False
