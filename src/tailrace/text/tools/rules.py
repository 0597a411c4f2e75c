"""Builds the rules of a Lark grammar over text in which some tags are special tokens.

The parser reads text, so a tag must have the same effect as a special token and when spelled out.
"""

import re
from collections.abc import Mapping

from tailrace.errors import InvalidRequestError
from tailrace.text.control_tokens import any_of
from tailrace.text.grammar import quoted
from tailrace.text.syntax import ID

ANYTHING = "/(?s:.*)/"
# Each argument's rule repeats the definitions that it uses, so a small request could fill the memory.
_MAX_WRITTEN = 2**23


def without(marker: str) -> str:
    """A terminal's clause that forbids the marker anywhere in its text."""
    return f"~({ANYTHING} {quoted(marker)} {ANYTHING})"


class Rules:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """`special_ids` has the ids of the tags that are special tokens."""
        self.lines = ["TEXT: /(?s:.+)/"]
        self._special_ids = special_ids
        self._special = re.compile(any_of(special_ids))
        self._pieces = re.compile(f"({any_of([*special_ids, ID])})")
        self._names: dict[tuple[str, str], str] = {}
        self._written = 0

    def rule(self, body: str, attributes: str = "") -> str:
        """Returns the name of a rule with this body. Equal rules share a name, and so a lexeme."""
        return self._named("rule", attributes, body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", "", body)

    def fixed(self, pattern: str) -> str:
        """Exactly this text, with any word for an id."""

        def piece(text: str) -> str:
            if text == ID:
                return self.terminal("/[A-Za-z0-9_-]{1,64}/")
            return f"<[{self._special_ids[text]}]>" if text in self._special_ids else quoted(text)

        return " ".join(map(piece, filter(None, self._pieces.split(pattern)))) or '""'

    def optional(self, pattern: str) -> str:
        return f"({self.fixed(pattern)})?" if pattern else ""

    def has_special(self, text: str) -> bool:
        return self._special.search(text) is not None

    def through(self, marker: str, text: str = ANYTHING) -> str:
        """Text that matches a terminal, and then the first occurrence of the marker."""
        spelled = self.rule(f"{text} {quoted(marker)}", "[lazy]")
        if not (special := self._special.search(marker)):
            return spelled
        # No text matches a special token, so the text before it needs no lazy rule.
        lead, rest = marker[: special.start()], self.fixed(marker[special.start() :])
        if text == ANYTHING and not lead.strip():
            return f"({spelled} | TEXT? {rest})"
        return f"({spelled} | {self.terminal(f'{text} {quoted(lead)}' if lead else text)} {rest})"

    def _named(self, kind: str, attributes: str, body: str) -> str:
        self._written += len(body)
        if self._written > _MAX_WRITTEN:
            raise InvalidRequestError("The schemas of the tools are too large to enforce.", "tools")
        key = kind + attributes, body
        if key not in self._names:
            self._names[key] = name = f"{kind}_{len(self._names)}"
            self.lines.append(f"{name}{attributes}: {body}")
        return self._names[key]
