"""How each family of models writes its calls. History, grammars and detection all come from these."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.text.parts import Read
from tailrace.text.tokenizer import Tokenizer
from tailrace.text.tools.definitions import Tool
from tailrace.text.tools.reading import (
    DEEPSEEK_CALL,
    DEEPSEEK_CALL_END,
    DEEPSEEK_CALLS,
    DEEPSEEK_CALLS_END,
    DEEPSEEK_SEPARATOR,
    CallReader,
)

ArgumentForm = Literal["object", "string"]

_TOOL = Tool(
    "probe_tool", "A.", {"type": "object", "properties": {"key": {"type": "string", "description": "B."}}}
)
_ARGUMENTS: dict[ArgumentForm, Any] = {"object": {"key": "probe_value"}, "string": '{"key": "probe_value"}'}
_IDS = ("probe0001", "probe0002")
_SYSTEM = {"role": "system", "content": "probe_system"}
_USER = {"role": "user", "content": "Hello"}


class CallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """Calls are `trigger lead call (separator call)* end`, and each is `head arguments tail`."""

    trigger: str
    lead: str = ""
    head: str
    """With NAME for the tool's name."""
    tail: str = ""
    separator: str
    end: str = ""
    other_markers: tuple[str, ...] = ()
    """Like the trigger, these may be tokens of their own."""
    read: Callable[[CallReader], Read[None]]
    unmarked: bool = False
    """An output that begins with a call needs no trigger."""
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
        """From each call's name and arguments. `mark` is applied to all the text but those."""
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
    "qwen3": HERMES,
    "mistral": _MISTRAL,
    "mistral_v11": msgspec.structs.replace(
        _MISTRAL, lead="", head="NAME[ARGS]", tail="", separator="[TOOL_CALLS]", end=""
    ),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": msgspec.structs.replace(
        DEEPSEEK_V3, head=f"{DEEPSEEK_CALL}NAME{DEEPSEEK_SEPARATOR}", tail=DEEPSEEK_CALL_END, separator=""
    ),
    # Last, since plain JSON could be part of another format.
    "llama3": _LLAMA3,
}


class Dialect(msgspec.Struct, frozen=True, kw_only=True):
    """What the template cannot show is written into ordinary messages."""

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
        # A template with a syntax of its own would ask for calls that we cannot read.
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
