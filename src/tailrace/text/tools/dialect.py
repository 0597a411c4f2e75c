"""What a chat template does with tools, found by rendering small conversations with it."""

from typing import Any, Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.text.tokenizer import Tokenizer
from tailrace.text.tools.definitions import Tool
from tailrace.text.tools.formats import DEEPSEEK_V3, FORMATS, HERMES, CallFormat

ArgumentForm = Literal["object", "string"]

_TOOL = Tool(
    "probe_tool", "A.", {"type": "object", "properties": {"key": {"type": "string", "description": "B."}}}
)
_ARGUMENTS: dict[ArgumentForm, Any] = {"object": {"key": "probe_value"}, "string": '{"key": "probe_value"}'}
_IDS = ("probe0001", "probe0002")
_SYSTEM = {"role": "system", "content": "probe_system"}
_USER = {"role": "user", "content": "Hello"}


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
