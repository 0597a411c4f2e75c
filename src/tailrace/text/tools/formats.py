"""The description of a tool call syntax, and the formats that `tool_parser` names.

One description drives the streaming parser (`reader.py`), the grammar (`constraint.py`) and the writing of
calls into prompts. Most models' descriptions come from their chat templates (`derivation.py`).
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from tailrace.text.syntax import ID, KEY, NAME, TAG, TYPE, readable

Mark = Callable[[str], str]
"""Marks the control tokens in a text that we write, as the template's own are marked."""

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
PYTHON_QUOTES = ("'", '"')

_ENVELOPE = re.compile(rf'\{{[^{{}}]*?"(?P<name>\w+)":\s*"{NAME}"[^{{}}]*"(?P<arguments>\w+)":\s*$')


def json_type(value: object) -> str:
    kinds = (str, "string"), (bool, "boolean"), (int, "integer"), (float, "number"), (Mapping, "object")
    return next(
        (name for kind, name in kinds if isinstance(value, kind)), "null" if value is None else "array"
    )


class KeyedArguments(msgspec.Struct, frozen=True, kw_only=True):
    """Arguments that are not one JSON object. Each is `opening value closing`, with `separator` between."""

    opening: str
    """A pattern with KEY, and perhaps TYPE."""
    closing: str = ""
    separator: str = ""
    quote: str = ""
    """What a string stands between. Without one, a value is raw text that only the tool's schema can type."""
    wrapper: tuple[str, str] | None = None
    """What may stand around a raw string that holds markup, such as XML's CDATA."""
    type_words: tuple[str, ...] = ()
    """What TYPE is for each of `JSON_TYPES`."""
    item_key: str = ""
    """If set, objects and arrays are nested arguments, and this is the key of an array's items."""
    python_constants: bool = False
    """Whether true, false and null are spelled True, False and None."""
    sorts_keys: bool = False

    def opening_of(self, kind: str) -> str:
        return self.opening.replace(TYPE, self.type_words[JSON_TYPES.index(kind)] if self.type_words else "")

    def write(self, pairs: Iterable[tuple[str, Any]], mark: Mark) -> str:
        return mark(self.separator).join(
            mark(self.opening_of(json_type(value))).replace(KEY, key)
            + self._value(value, mark)
            + mark(self.closing).replace(KEY, key)
            for key, value in pairs
        )

    def _value(self, value: Any, mark: Mark) -> str:
        if self.item_key and isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else ((self.item_key, each) for each in value)
            return self.write(items, mark)
        if isinstance(value, str) and self.wrapper and not set(value).isdisjoint("<&\n"):
            return value.join(map(mark, self.wrapper))
        if isinstance(value, str) and self.quote not in PYTHON_QUOTES:
            return mark(self.quote) + value + mark(self.quote)
        if self.quote and self.quote not in PYTHON_QUOTES:
            if isinstance(value, dict):
                return f"{{{self.write(value.items(), mark)}}}"
            if isinstance(value, list):
                return f"[{','.join(self._value(each, mark) for each in value)}]"
        if self.python_constants and isinstance(value, bool | None):
            return str(value)
        return json.dumps(value, ensure_ascii=False)


class Envelope(msgspec.Struct, frozen=True):
    """The JSON object that holds both a call's name and its arguments."""

    before: str
    name_key: str
    arguments_key: str
    after: str


class CallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """Calls are `trigger lead call (separator call)* end`, and each is `head arguments tail`."""

    name: str = ""
    """As `tool_parser` knows it, if it does."""
    bridge: str = ""
    """What the model writes between its text and the trigger."""
    trigger: str
    lead: str = ""
    head: str
    """A pattern with NAME, and perhaps ID."""
    keyed: KeyedArguments | None = None
    """None if the arguments are a JSON object."""
    tail: str = ""
    separator: str
    end: str = ""
    unmarked: bool = False
    """Whether calls at the very start of the answer may omit the trigger, which may then be empty."""
    ids: Literal["any", "short", "named"] = "any"
    """The ids that past calls need: any, nine letters and digits, or `functions.NAME:INDEX`."""
    also: "CallFormat | None" = None
    """Another syntax that may follow the same trigger. It is parsed, but never forced or written."""

    @property
    def patterns(self) -> tuple[str, ...]:
        """All of the fixed text. The special tokens in it must reach the parser."""
        own = self.bridge, self.trigger + self.lead, self.head, self.tail, self.separator, self.end
        keyed = (self.keyed.opening, self.keyed.closing, self.keyed.quote) if self.keyed else ()
        return *own, *keyed, *(self.also.patterns if self.also else ())

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(TAG.findall(" ".join(self.patterns))))

    @property
    def opening(self) -> str:
        return self.lead if self.unmarked else self.trigger + self.lead

    @property
    def first_character(self) -> str:
        return (self.opening + self.head).lstrip()[0]

    def starts_bare(self, beside_answer: bool) -> bool:
        """Whether calls may begin with no trigger. Beside a constrained answer, JSON could be that answer."""
        return self.unmarked and not (beside_answer and self.trigger and self.first_character == "{")

    @property
    def envelope(self) -> Envelope | None:
        if self.keyed or not (found := _ENVELOPE.search(self.head)):
            return None
        after = self.tail.partition("}")[2]
        return Envelope(self.head[: found.start()], found["name"], found["arguments"], after)

    @property
    def summary(self) -> str:
        """The format's name, or else the look of a call."""
        arguments = "{...}"
        if keyed := self.keyed:
            arguments = f"{keyed.opening}{keyed.quote}...{keyed.quote}{keyed.closing}"
        return self.name or readable(self.opening + self.head + arguments + self.tail + self.end)

    def write(self, calls: Iterable[tuple[str, str]], mark: Mark = str) -> str:
        """Formats (name, JSON text) pairs as the model would. `mark` is applied to the syntax around them."""

        def call(index: int, name: str, arguments: str) -> str:
            head, tail = (mark(each).replace(ID, str(index)) for each in (self.head, self.tail))
            if self.keyed and isinstance(decoded := decoded_arguments(arguments), dict):
                arguments = self.keyed.write(decoded.items(), mark)
            return head.replace(NAME, name) + arguments + tail.replace(NAME, name)

        written = (call(index, *each) for index, each in enumerate(calls))
        return mark(self.opening) + mark(self.separator).join(written) + mark(self.end)


def decoded_arguments(arguments: str) -> dict[str, Any] | str:
    """Parses the arguments. Malformed ones are kept as text, since an error would block every later turn."""
    try:
        return msgspec.json.decode(arguments.strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return arguments


JSON_HEAD = f'{{"name": "{NAME}", "arguments": '

HERMES = CallFormat(
    name="hermes",
    trigger="<tool_call>",
    head=f"\n{JSON_HEAD}",
    tail="}\n</tool_call>",
    separator="\n<tool_call>",
)
_MISTRAL = CallFormat(
    name="mistral",
    trigger="[TOOL_CALLS]",
    lead="[",
    head=JSON_HEAD,
    tail="}",
    separator=", ",
    end="]",
    ids="short",
)
_MISTRAL_V11 = CallFormat(
    name="mistral_v11", trigger="[TOOL_CALLS]", head=f"{NAME}[ARGS]", separator="[TOOL_CALLS]", ids="short"
)
_MISTRAL_WITH_ID = replace(_MISTRAL_V11, head=f"{NAME}[CALL_ID]{ID}[ARGS]")
DEEPSEEK_V3 = CallFormat(
    name="deepseek_v3",
    trigger="<｜tool▁calls▁begin｜>",
    head=f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
    end="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    name="deepseek_v31",
    head=f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    separator="",
)
_PYTHONIC = CallFormat(
    name="pythonic",
    trigger="",
    lead="[",
    head=f"{NAME}(",
    keyed=KeyedArguments(opening=f"{KEY}=", separator=", ", quote='"', python_constants=True),
    tail=")",
    separator=", ",
    end="]",
    unmarked=True,
)
_NAMED = (
    HERMES,
    CallFormat(
        name="llama3",
        trigger="<|python_tag|>",
        head=f'{{"name": "{NAME}", "parameters": ',
        tail="}",
        separator="; ",
        unmarked=True,
    ),
    # Other servers have one name for all versions of each of these two syntaxes.
    replace(_MISTRAL, also=_MISTRAL_WITH_ID),
    replace(_MISTRAL_V11, also=replace(_MISTRAL_WITH_ID, also=_MISTRAL)),
    replace(DEEPSEEK_V3, also=_DEEPSEEK_V31),
    replace(_DEEPSEEK_V31, also=DEEPSEEK_V3),
    CallFormat(
        name="qwen3_coder",
        trigger="<tool_call>",
        head=f"\n<function={NAME}>",
        keyed=KeyedArguments(opening=f"\n<parameter={KEY}>\n", closing="\n</parameter>"),
        tail="\n</function>\n</tool_call>",
        separator="\n<tool_call>",
    ),
    CallFormat(
        name="kimi_k2",
        trigger="<|tool_calls_section_begin|>",
        head=f"<|tool_call_begin|>functions.{NAME}:{ID}<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        separator="",
        end="<|tool_calls_section_end|>",
        ids="named",
    ),
    _PYTHONIC,
    replace(_PYTHONIC, name="lfm2", trigger="<|tool_call_start|>", end="]<|tool_call_end|>", unmarked=False),
)
FORMATS = {each.name: each for each in _NAMED}
