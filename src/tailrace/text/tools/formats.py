"""Each model family's tool call syntax, the parsers for it, and its detection from a chat template.

Models stray from their format, so the parsers are lenient. Whatever turns out not to be a call stays held in
the cursor, and is emitted as text.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.text.parts import CallArguments, CallStart, Cursor, Part, Read, new_call_id
from tailrace.text.tokenizer import Tokenizer
from tailrace.text.tools.definitions import NAME_CHARACTER, Tool

DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"
DEEPSEEK_CALLS_END = DEEPSEEK_CALLS.replace("begin", "end")
DEEPSEEK_CALL = DEEPSEEK_CALLS.replace("calls", "call")
DEEPSEEK_CALL_END = DEEPSEEK_CALL.replace("begin", "end")
DEEPSEEK_SEPARATOR = DEEPSEEK_CALLS.replace("calls▁begin", "sep")

_NAME = re.compile(NAME_CHARACTER + "*")
_ARGUMENT_KEYS = ("arguments", "parameters")

ArgumentForm = Literal["object", "string"]

_TOOL = Tool(
    "probe_tool", "A.", {"type": "object", "properties": {"key": {"type": "string", "description": "B."}}}
)
_ARGUMENTS: dict[ArgumentForm, Any] = {"object": {"key": "probe_value"}, "string": '{"key": "probe_value"}'}
_IDS = ("probe0001", "probe0002")
_SYSTEM = {"role": "system", "content": "probe_system"}
_USER = {"role": "user", "content": "Hello"}


class CallReader:
    def __init__(self, cursor: Cursor, emit: Callable[[Part], None], names: Collection[str]) -> None:
        self.count = 0
        self._cursor = cursor
        self._emit = emit
        self._names = names

    def hermes(self) -> Read[None]:
        if (yield from self.objects()):
            yield from self._cursor.closer("</tool_call>")

    def llama(self) -> Read[None]:
        yield from self.objects()

    def mistral(self) -> Read[None]:
        cursor = self._cursor
        yield from cursor.spaces()
        if not (name := (yield from cursor.run(_NAME))):
            yield from self.objects()
            return
        if (yield from cursor.literal("[CALL_ID]")):
            yield from cursor.run(_NAME)
        yield from cursor.literal("[ARGS]")
        yield from self._call(name)

    def deepseek(self) -> Read[None]:
        cursor = self._cursor
        while (yield from self._after_spaces(DEEPSEEK_CALL)):
            name = yield from cursor.run(_NAME)
            if not (yield from cursor.literal(DEEPSEEK_SEPARATOR)):
                return
            # Before V3.1, the separator follows the word "function", and the arguments are fenced.
            name = (yield from cursor.run(_NAME)) or name
            yield from self._after_spaces("```json")
            if not (yield from self._call(name)):
                return
            for marker in "```", DEEPSEEK_CALL_END, DEEPSEEK_CALLS_END:
                yield from cursor.closer(marker)

    def objects(self, *, unmarked: bool = False) -> Read[bool]:
        """Parses calls written as JSON objects, in a list or not. If `unmarked`, they may be the answer."""
        cursor, count = self._cursor, self.count
        is_list = not unmarked and (yield from self._after_spaces("["))
        while (yield from self._object(unmarked)):
            yield from cursor.closer("," if is_list else ";")
        if is_list and self.count > count:
            yield from cursor.closer("]")
        return self.count > count

    def _object(self, unmarked: bool) -> Read[bool]:
        cursor, count = self._cursor, self.count
        name = early_arguments = None
        if not (yield from self._after_spaces("{")):
            return False
        while True:
            key = _string((yield from self._value()))
            if key is None or not (yield from self._after_spaces(":")):
                return False
            if self.count > count:
                yield from self._value()
                cursor.release()
            elif key == "name":
                name = _string((yield from self._value()))
                if not name or (unmarked and name not in self._names):
                    return False
            elif key in _ARGUMENT_KEYS:
                if name is None or not (yield from self._call(name)):
                    early_arguments = yield from self._value()
            elif unmarked and key != "type":
                return False
            else:
                yield from self._value()
            if not (yield from self._after_spaces(",")):
                break
        if not (yield from cursor.literal("}")):
            return False
        if self.count == count:
            arguments = _as_object(early_arguments or "null")
            if name is None or arguments is None or (unmarked and early_arguments is None):
                return False
            self._start(name)
            self._add_arguments(arguments)
        cursor.release()
        return True

    def _call(self, name: str) -> Read[bool]:
        """Streams the arguments as they come, if an object is next."""
        yield from self._cursor.spaces()
        if not name or (yield from self._cursor.peek()) != "{":
            return False
        self._start(name)
        yield from self._cursor.json_value(self._add_arguments)
        return True

    def _start(self, name: str) -> None:
        self._cursor.release()
        self._emit(CallStart(self.count, new_call_id(), name))
        self.count += 1

    def _add_arguments(self, text: str) -> None:
        self._emit(CallArguments(self.count - 1, text))

    def _after_spaces(self, marker: str) -> Read[str]:
        yield from self._cursor.spaces()
        return (yield from self._cursor.literal(marker))

    def _value(self) -> Read[str]:
        yield from self._cursor.spaces()
        return (yield from self._cursor.json_text())


def _string(text: str) -> str | None:
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return None


def _as_object(text: str) -> str | None:
    """Normalizes arguments to a JSON object. Some models write them as a JSON string, or as null."""
    text = "{}" if text in ("null", '""') else (_string(text) or text).strip()
    return text if text.startswith("{") else None


class CallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """Calls are `trigger lead call (separator call)* end`, and each is `head arguments tail`."""

    trigger: str
    lead: str = ""
    head: str
    """The text before the arguments, in which NAME stands for the tool's name."""
    tail: str = ""
    separator: str
    end: str = ""
    other_markers: tuple[str, ...] = ()
    """Like the trigger, these may be tokens of their own."""
    read: Callable[[CallReader], Read[None]]
    unmarked: bool = False
    """Whether a call at the very start of the output may omit the trigger."""
    short_ids: bool = False
    """The templates take only call ids of nine letters and digits."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.trigger, *self.other_markers

    @property
    def opening(self) -> str:
        return self.lead if self.unmarked else self.trigger + self.lead

    def head_of(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def write(self, calls: Iterable[tuple[str, str]], mark: Callable[[str], str] = str) -> str:
        """Formats (name, arguments) pairs as the model would. `mark` is applied to the syntax around them."""
        head, tail = mark(self.head), mark(self.tail)
        written = (head.replace("NAME", name) + arguments + tail for name, arguments in calls)
        return mark(self.opening) + mark(self.separator).join(written) + mark(self.end)


HERMES = CallFormat(
    trigger="<tool_call>",
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n<tool_call>",
    other_markers=("</tool_call>",),
    read=CallReader.hermes,
)
_LLAMA3 = CallFormat(
    trigger="<|python_tag|>",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    separator="; ",
    read=CallReader.llama,
    unmarked=True,
)
_MISTRAL = CallFormat(
    trigger="[TOOL_CALLS]",
    lead="[",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    separator=", ",
    end="]",
    other_markers=("[ARGS]", "[CALL_ID]"),
    read=CallReader.mistral,
    short_ids=True,
)
DEEPSEEK_V3 = CallFormat(
    trigger=DEEPSEEK_CALLS,
    head=f"{DEEPSEEK_CALL}function{DEEPSEEK_SEPARATOR}NAME\n```json\n",
    tail=f"\n```{DEEPSEEK_CALL_END}",
    separator="\n",
    end=DEEPSEEK_CALLS_END,
    other_markers=(DEEPSEEK_CALL, DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END, DEEPSEEK_CALLS_END),
    read=CallReader.deepseek,
)
FORMATS = {
    "hermes": HERMES,
    "mistral": _MISTRAL,
    "mistral_v11": msgspec.structs.replace(
        _MISTRAL, lead="", head="NAME[ARGS]", tail="", separator="[TOOL_CALLS]", end=""
    ),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": msgspec.structs.replace(
        DEEPSEEK_V3, head=f"{DEEPSEEK_CALL}NAME{DEEPSEEK_SEPARATOR}", tail=DEEPSEEK_CALL_END, separator=""
    ),
    # This is tried last, since its plain JSON could be part of another format.
    "llama3": _LLAMA3,
}


class Dialect(msgspec.Struct, frozen=True, kw_only=True):
    """What a chat template can render of tool use. The rest is rewritten into ordinary messages."""

    format: CallFormat
    shows_tools: bool = False
    arguments: ArgumentForm | None = None
    """How the template takes a past call's arguments. None if it does not show calls."""
    shows_parallel_calls: bool = True
    shows_results: bool = False
    shows_system: bool
    keeps_system_after_result: bool = True
    takes_user_after_result: bool = True


def find_dialect(tokenizer: Tokenizer, parser: str, with_tools: bool) -> Dialect:
    def render(messages: list[dict[str, Any]]) -> str:
        try:
            return tokenizer.render_chat(messages, tools=[_TOOL.for_template()] if with_tools else None)
        except InvalidRequestError:
            return ""

    shows_system = "probe_system" in render([_SYSTEM, _USER])
    rendered = {form: render(_exchange(form, calls=1)) for form in _ARGUMENTS}
    candidates = FORMATS.values() if parser == "auto" else [FORMATS[parser]]
    matches = [(each, form) for each in candidates for form in rendered if _is_in(each, rendered[form])]
    form: ArgumentForm | None
    if matches:
        call_format, form = matches[0]
    elif parser != "auto":
        call_format = FORMATS[parser]
        form = next((form for form in rendered if "probe_value" in rendered[form]), None)
    elif tokenizer.templates.mention(DEEPSEEK_V3.trigger):
        # R1's template shows calls only beside null content, and then closes them wrongly.
        call_format, form = DEEPSEEK_V3, None
    else:
        # The template may have a syntax that we cannot parse, so we describe the tools in Hermes format.
        return Dialect(format=HERMES, shows_system=shows_system)
    exchange = _exchange(form or "string", calls=1)
    return Dialect(
        format=call_format,
        shows_tools=_TOOL.name in render([_USER]),
        arguments=form,
        shows_parallel_calls=not form or render(_exchange(form, calls=2)).count("probe_value") > 1,
        shows_results=(form is not None or call_format is DEEPSEEK_V3)
        and "probe_result" in rendered[form or "string"],
        shows_system=shows_system,
        keeps_system_after_result=not (form and shows_system)
        or "probe_system" in render([_SYSTEM, *exchange]),
        takes_user_after_result=not form or bool(render([*exchange, _USER])),
    )


def _exchange(form: ArgumentForm, calls: int) -> list[dict[str, Any]]:
    function = {"name": _TOOL.name, "arguments": _ARGUMENTS[form]}
    tool_calls = [{"id": each, "type": "function", "function": function} for each in _IDS[:calls]]
    result = {"role": "tool", "name": _TOOL.name, "content": "probe_result"}
    results = [result | {"tool_call_id": each} for each in _IDS[:calls]]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": tool_calls}, *results]


def _is_in(call_format: CallFormat, text: str) -> bool:
    call = call_format.opening + call_format.head_of(_TOOL.name) + _ARGUMENTS["string"]
    # Some of Mistral's templates show a past call's id, which the model need not write.
    return "".join(call.split()) in "".join(text.replace(f"[CALL_ID]{_IDS[0]}", "").split())
