"""Compiles a chat template in a Jinja sandbox, and marks the control tokens in its source.

It is imported with the first chat, since Jinja would add 40 ms to the start.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import takewhile
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.lexer import Token, TokenStream
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tailrace.errors import CheckpointError
from tailrace.text.control_tokens import ControlTokens, Verbatim, any_of, marked

_LITERALS = ("string", "data")
_JOINS = ("add", "tilde", "variable_begin")
_ENDS_OF_OPERAND = ("add", "tilde", "variable_end", "block_end")
_ROLES = ("system", "developer", "user", "assistant", "tool")
# What may be the start of a token, at the end of a literal or before a format string's field.
_UNFINISHED = r"(?P<unfinished>[<\[][^<\[\s{%]*(?=[{%]|\Z))"
_BRACKETS = ("<", "</", "[", "[/")


def compile_template(source: str, origin: str, control: ControlTokens | None) -> jinja2.Template:
    """Compiles a template in Jinja's sandbox. With `control`, the control tokens in its source are marked."""

    class Marks(Extension):
        def filter_stream(self, stream: TokenStream) -> Iterable[Token]:
            return stream if control is None else mark_literals(list(stream), control)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols, Marks]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=_strftime_now, dict=_DictMaker(), namespace=_Namespace
    )
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(
            f"The chat template from {origin} is not valid at line {error.lineno}: {error.message}"
        ) from None
    except (SyntaxError, RecursionError) as error:  # Python raises these when it compiles Jinja's output.
        raise CheckpointError(f"The chat template from {origin} is not valid: {error}.") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        line = parser.stream.expect("name:generation").lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _DictMaker:
    """Stands in for `dict`, whose unbound methods would let a template change the caller's data."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Namespace(Namespace):
    """Refuses private names, through which a template could plant hooks that run unsandboxed."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private name {name!r}")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    if isinstance(value, Verbatim):
        return value
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def mark_literals(tokens: Sequence[Token], control: ControlTokens) -> Iterator[Token]:
    """Marks the control tokens in the string literals of a lexed Jinja template.

    Some templates build a token from pieces, as in `'<|' + role + '|>'`, so the first piece is marked. Others
    put a request's strings in brackets, as in `'<' + key + '>'`, which must stay text. A lone bracket is
    therefore marked only if it is joined to a role or a constant that continues a control token.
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
            # As a call's argument or before `in`, the literal is searched for, not written to the prompt.
            return following not in ("rparen", "comma", "name") and control.begins_one(start)
        values = _values_of_operand(tokens, at + 2, constants) if following in _JOINS else []
        return any(value and control.begins_one(start + value.partition(">")[0]) for value in values)

    def with_marks(token: Token, at: int) -> Token:
        text = pattern.sub(lambda found: marked(found[0]) if is_token(found, at) else found[0], token.value)
        return token._replace(value=text)

    return (with_marks(token, at) if token.type in _LITERALS else token for at, token in enumerate(tokens))


def _constants(tokens: Sequence[Token]) -> dict[str, list[str]]:
    """Maps each template variable to the string literals that are assigned to it."""
    constants: dict[str, list[str]] = defaultdict(list)
    for at, token in enumerate(tokens):
        if token.type == "assign":
            value = takewhile(lambda each: each.type not in ("block_end", "variable_end"), _from(tokens, at))
            constants[tokens[at - 1].value] += [each.value for each in value if each.type == "string"]
    return constants


def _values_of_operand(tokens: Sequence[Token], at: int, constants: dict[str, list[str]]) -> list[str]:
    """Returns the values of the operand at `at` that come from the template rather than from a request."""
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
