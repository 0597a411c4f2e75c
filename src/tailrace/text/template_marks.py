"""Marks the control tokens in a chat template's own text, as Jinja reads its source."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from jinja2.lexer import Token

from tailrace.text.control_tokens import ControlTokens, any_of, marked

_LITERALS = ("string", "data")
_JOINS = ("add", "tilde", "variable_begin")
_ENDS_OF_OPERAND = ("add", "tilde", "variable_end", "block_end")
_ROLES = ("system", "developer", "user", "assistant", "tool")
# What may be the start of a token, at the end of a literal or before a format string's field.
_UNFINISHED = r"(?P<unfinished>[<\[][^<\[\s{%]*(?=[{%]|\Z))"
_BRACKETS = ("<", "</", "[", "[/")


def mark_literals(tokens: Sequence[Token], control: ControlTokens) -> Iterator[Token]:
    """Some templates build a token from pieces, as in `'<|' + role + '|>'`, so its first piece is marked.

    Others put a request's strings in brackets, as in `'<' + key + '>'`, which must stay text. So a bracket
    alone is marked only if it is joined to a role or a constant that goes on to spell a control token.
    """
    literals = "\n".join(token.value for token in tokens if token.type in _LITERALS)
    pattern = re.compile(f"{any_of(each for each in control.spellings if each in literals)}|{_UNFINISHED}")
    constants = _constants(tokens)

    def is_token(found: re.Match[str], at: int) -> bool:
        if not (start := found["unfinished"]):
            return True
        if found.end() < len(found.string):
            return start not in _BRACKETS and control.begins_one(start)
        following = tokens[at + 1].type if at + 1 < len(tokens) else None
        if start not in _BRACKETS:
            # As an argument or before `in`, it is looked for in a message, and not written.
            return following not in ("rparen", "comma", "name") and control.begins_one(start)
        values = _values_of_operand(tokens, at + 2, constants) if following in _JOINS else []
        return any(value and control.begins_one(start + value.partition(">")[0]) for value in values)

    def with_marks(token: Token, at: int) -> Token:
        text = pattern.sub(lambda found: marked(found[0]) if is_token(found, at) else found[0], token.value)
        return token._replace(value=text)

    return (with_marks(token, at) if token.type in _LITERALS else token for at, token in enumerate(tokens))


def _constants(tokens: Sequence[Token]) -> dict[str, list[str]]:
    """The strings in each variable's assignments."""
    constants: dict[str, list[str]] = defaultdict(list)
    for at, token in enumerate(tokens):
        if token.type == "assign":
            value = takewhile(lambda each: each.type not in ("block_end", "variable_end"), _from(tokens, at))
            constants[tokens[at - 1].value] += [each.value for each in value if each.type == "string"]
    return constants


def _values_of_operand(tokens: Sequence[Token], at: int, constants: dict[str, list[str]]) -> list[str]:
    """Those that the template, and not a request, decides."""
    values: list[str] = []
    for token in takewhile(lambda each: each.type not in _ENDS_OF_OPERAND, _from(tokens, at)):
        if token.type in ("name", "string") and "role" in token.value:
            values += _ROLES
        elif token.type == "name":
            values += constants.get(token.value, [])
        elif token.type == "string" and not values and tokens[at].type != "name":
            values.append(token.value)
    return values


def _from(tokens: Sequence[Token], start: int) -> Iterator[Token]:
    return (tokens[at] for at in range(start, len(tokens)))
