"""OpenAI's `custom` tools, whose input is free text.

Chat templates know only functions, so the model sees a function with one string argument. A grammar becomes
that string's `pattern`, which the syntax of any call can enforce.
"""

import json
import re
from typing import Literal

from tailrace.protocols.lark_regex import regex_of_lark
from tailrace.protocols.schemas import Json
from tailrace.service import Tool

Syntax = Literal["lark", "regex"]

_ARGUMENT = "input"
_OPENING = re.compile(rf'\s*\{{\s*"{_ARGUMENT}"\s*:\s*"')
# Past this length, arguments that have not matched `_OPENING` are only collected.
_LONGEST_OPENING = 256
# Whole characters of a JSON string. The first half of a surrogate pair waits for what follows it.
_CHARACTERS = re.compile(
    r"(?:[^\"\\]+|\\[^u]|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u[dD][89abAB]\w\w(?=[^\\]|\\[^u]|\\u.{4})"
    r"|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|\\u(?=[0-9a-fA-F]{0,3}[^0-9a-fA-F]))*+",
    re.DOTALL,
)
_ESCAPES = re.compile(r'(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))+')
# In a regex: an escape, a class, a group's opening with its flags, a group's end, or a dot.
_REGEX_MARK = re.compile(r"\\.|\[(?:\\.|[^\]])*+\]?|\((?:\?([a-zA-Z-]{1,8})([:)]))?|[).]", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


def custom_tool(
    name: str, description: str | None, syntax: Syntax | None = None, definition: str = ""
) -> Tool:
    """The grammar is always shown. It is enforced too, unless it is Lark that no regex can express."""
    argument: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    regex = None
    if syntax is not None:
        kind = "Lark grammar" if syntax == "lark" else "regular expression"
        description = f"{description or ''}\n\nThe input must match this {kind}:\n{definition}".strip()
        regex = regex_of_lark(definition) if syntax == "lark" else definition
    if regex is not None:
        argument["pattern"] = f"^(?:{_with_explicit_dots(regex)})$"
    parameters = {"type": "object", "properties": {_ARGUMENT: argument}, "required": [_ARGUMENT]}
    return Tool(name, description, parameters, strict=regex is not None)


def _with_explicit_dots(regex: str) -> str:
    """The regex is Rust's and a `pattern` is ECMAScript's, whose dot ignores the flag `s` and excludes CR."""
    is_dotall = [False]  # One for each open group.

    def replace(mark: re.Match[str]) -> str:
        if mark[0] == ".":
            return r"[\s\S]" if is_dotall[-1] else r"[^\n]"
        if mark[0].startswith("("):
            on, _, off = (mark[1] or "").partition("-")
            inherited = is_dotall.pop() if mark[2] == ")" else is_dotall[-1]
            is_dotall.append("s" in on or (inherited and "s" not in off))
        elif mark[0] == ")" and len(is_dotall) > 1:
            is_dotall.pop()
        return mark[0]

    return _REGEX_MARK.sub(replace, regex)


def arguments_for(text: str) -> Json:
    """The arguments of an earlier call that had this input."""
    return {_ARGUMENT: text}


class InputDecoder:
    """Turns the deltas of a call's arguments into deltas of its input, the same wherever they are split."""

    def __init__(self) -> None:
        self._unread = ""
        self._state: Literal["before", "inside", "after"] = "before"

    def feed(self, delta: str) -> str:
        if self._state == "after":
            return ""
        self._unread += delta
        if self._state == "before":
            if (opening := _OPENING.match(self._unread, 0, _LONGEST_OPENING)) is None:
                return ""
            self._state, self._unread = "inside", self._unread[opening.end() :]
        whole = _CHARACTERS.match(self._unread)
        assert whole is not None
        self._unread = self._unread[whole.end() :]
        if self._unread.startswith('"'):
            self._state = "after"
        # A backslash that begins no escape stays as the model wrote it.
        return _without_surrogates(_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), whole[0]))

    def finish(self) -> str:
        """The input of a call whose arguments began in another way, such as under another name."""
        if self._state != "before":
            return ""
        try:
            arguments = json.loads(self._unread)
        except (ValueError, RecursionError):
            return self._unread
        match arguments:
            case {"input": str(text)} | str(text):
                return _without_surrogates(text)
            case dict() if len(arguments) <= 1 and isinstance(
                only := next(iter(arguments.values()), ""), str
            ):
                return _without_surrogates(only)
        return self._unread


def _without_surrogates(text: str) -> str:
    """Half of a pair cannot be sent as UTF-8."""
    return _SURROGATE.sub("\ufffd", text)
