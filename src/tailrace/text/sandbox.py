"""The Jinja dialect of chat templates. A template comes with a download, so it runs sandboxed."""

import json
from collections.abc import Iterable
from datetime import datetime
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
from tailrace.text.control_tokens import ControlTokens
from tailrace.text.messages import Verbatim
from tailrace.text.template_marks import mark_literals


def compile_template(source: str, origin: str, control: ControlTokens | None) -> jinja2.Template:
    """With `control`, the template writes those tokens with their marks."""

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
    except (SyntaxError, RecursionError) as error:  # Found by Python, in the code that Jinja wrote.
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
