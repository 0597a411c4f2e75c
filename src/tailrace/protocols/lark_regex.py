"""Translates a Lark grammar without recursion into one regular expression, by inlining its rules.

A call's arguments are usually JSON, where a string's quotes and line breaks are escaped. llguidance can apply
a regex to the text behind the escapes, but not a grammar.
"""

import json
import re

MAX_LENGTH = 20_000
"""Of the grammar and of the regex, which inlining can make exponentially longer."""

_TOKEN = re.compile(
    r"(?P<skipped>[ \t\r]+|(?://|#)[^\n]*)"
    r'|"(?:[^"\\\n]|\\.)*"i?|/(?:[^/\\\n]|\\.)+/[is]*|%import\b|\w+|->|\n|.'
)
_NAME = re.compile(r"[A-Za-z_]\w*")
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
}


def regex_of_lark(grammar: str) -> str | None:
    """None if the grammar is recursive or too long, or has syntax such as `%ignore` that is not read here."""
    if len(grammar) > MAX_LENGTH:
        return None
    try:
        return _Inliner(grammar).rule("start")
    except (ValueError, RecursionError):
        return None


class _Inliner:
    def __init__(self, grammar: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._regexes: dict[str, str] = {}
        for statement in _statements(grammar):
            match statement:
                case ["%import", "common", ".", name] if name in _COMMON:
                    self._regexes[name] = _COMMON[name]
                case [name, ":", *body] | ["?" | "!", name, ":", *body] if name not in self._bodies:
                    self._bodies[name] = body
                case _:
                    raise ValueError(statement)

    def rule(self, name: str) -> str:
        if name not in self._regexes:
            # A body is taken out while it is read, so a rule that reaches itself finds none.
            if (body := self._bodies.pop(name, None)) is None:
                raise ValueError(name)
            self._regexes[name] = self._alternatives(["", *reversed(body)], closer="")
        return self._regexes[name]

    def _alternatives(self, tokens: list[str], closer: str) -> str:
        """Pops tokens from the end of the list, through `closer`."""
        pieces: list[str] = []
        length = 0
        while (token := tokens.pop()) != closer:
            if token == "->" and _NAME.fullmatch(tokens[-1]):  # An alias only names a node of the tree.
                tokens.pop()
                continue
            piece = token if token == "|" else self._atom(token, tokens)
            if token != "|" and tokens[-1] in ("?", "*", "+"):
                piece = f"(?:{piece}){tokens.pop()}"
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_LENGTH:
                raise ValueError(length)
        return "".join(pieces)

    def _atom(self, token: str, tokens: list[str]) -> str:
        """A regex that can be concatenated with others."""
        if token == "(":
            return f"(?:{self._alternatives(tokens, ')')})"
        if token == "[":
            return f"(?:{self._alternatives(tokens, ']')})?"
        if _NAME.fullmatch(token):
            return f"(?:{self.rule(token)})"
        if len(token) < 2 or token[0] not in '"/':
            raise ValueError(token)
        inside, _, flags = token[1:].rpartition(token[0])
        if token[0] == '"':
            literal = _SPECIAL.sub(r"\\\g<0>", json.loads(f'"{inside}"'))
            inside = literal.replace("\n", r"\n").replace("\r", r"\r")
        return f"(?{flags}:{inside})" if flags or token[0] == "/" else inside


def _statements(grammar: str) -> list[list[str]]:
    """The tokens of each line. A line that starts with `|` continues the one before."""
    statements: list[list[str]] = []
    is_new_line = True
    for match in _TOKEN.finditer(grammar):
        if match[0] == "\n":
            is_new_line = True
        elif not match["skipped"]:
            if not statements or (is_new_line and match[0] != "|"):
                statements.append([])
            statements[-1].append(match[0])
            is_new_line = False
    return statements
