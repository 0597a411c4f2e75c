"""One Lark grammar for a whole output: free reasoning, then calls or an answer.

The parser reads text, so a marker must have the same effect as a special token and when spelled out.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tailrace.text.grammar import JSON_LAYOUT, lark_of, quoted
from tailrace.text.output_parser import Thinking
from tailrace.text.tools.definitions import Tool
from tailrace.text.tools.formats import CallFormat
from tailrace.types import GuidedDecodingParams

# If a schema has only these top-level keywords, its `properties` list all of its arguments.
_PLAIN_KEYWORDS = {
    "type",
    "properties",
    "required",
    "title",
    "description",
    "$schema",
    "$defs",
    "definitions",
}
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")


class AllowedCalls(msgspec.Struct, frozen=True, kw_only=True):
    tools: Sequence[Tool]
    required: bool
    parallel: bool


def output_grammar(
    thinking: Thinking | None,
    form: CallFormat | None,
    calls: AllowedCalls | None,
    answer: GuidedDecodingParams | None,
    special_ids: Mapping[str, int],
) -> str:
    """Returns the Lark grammar. `special_ids` has the ids of the markers that are special tokens."""
    grammar = _Grammar(special_ids)
    options = [grammar.calls(form, calls, amid_text=answer is None)] if form and calls else []
    if answer is not None and not (calls and calls.required):
        grammar.rules.append(f"answer: %lark {{\n{lark_of(answer)}\n}}")
        options.append("answer")
    start = f"start: {grammar.reasoning(thinking) if thinking else ''} ({' | '.join(options)})"
    return "\n".join(["%llguidance {}", start, *grammar.rules, "TEXT: /(?s:.+)/\n"])


class _Grammar:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._special_ids = special_ids

    def reasoning(self, thinking: Thinking) -> str:
        style = thinking.style
        rest = f"{self._text_through('thought', style.closer)} {self._fixed(style.gap)}"
        # The rule is lazy, or the answer's free text would match the opening tag too.
        self.rules.append(f"opener[lazy]: {quoted(style.opener)}")
        token = self._special_ids.get(style.opener)
        if thinking.state == "open":
            return rest if token is None else f"<[{token}]>? {rest}"
        return f"(opener {rest})?" if token is None else f"((opener | <[{token}]>) {rest})?"

    def calls(self, form: CallFormat, allowed: AllowedCalls, amid_text: bool) -> str:
        for number, tool in enumerate(allowed.tools):
            self.rules.append(
                f"arguments_{number}: %json {json.dumps(arguments_schema(tool, allowed.required))}"
            )
        heads = (self._fixed(form.head_of(tool.name)) for tool in allowed.tools)
        choices = " | ".join(f"{head} arguments_{number}" for number, head in enumerate(heads))
        self.rules.append(f"call: ({choices}) {self._fixed(form.tail)}")
        # Mistral's older tokenizers put a space before the list.
        lead = f"({self._fixed(form.lead)} | {self._fixed(' ' + form.lead)})" if form.lead else ""
        more = f"({self._fixed(form.separator)} call)*" if allowed.parallel else ""
        self.rules.append(f"calls: {lead} call {more} {self._fixed(form.end)}")

        trigger = self._fixed(form.trigger)
        if allowed.required:
            return f"({trigger})? calls" if form.unmarked else f"{trigger} calls"
        if not amid_text:
            return f"{trigger} calls"
        if not form.unmarked:
            return f"TEXT | {self._text_through('prose', form.trigger)} calls"
        self.rules.append(f"PROSE: /\\s*[^\\s{{](?s:.*)/ & ~(/(?s:.*)/ {quoted(form.trigger)} /(?s:.*)/)")
        return f"PROSE | ({trigger})? calls"

    def _text_through(self, name: str, marker: str) -> str:
        self.rules.append(f"{name}[lazy]: /(?s:.*)/ {quoted(marker)}")
        token = self._special_ids.get(marker)
        return name if token is None else f"({name} | TEXT? <[{token}]>)"

    def _fixed(self, text: str) -> str:
        ids = self._special_ids
        pieces = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else quoted(piece) for piece in pieces if piece)


def arguments_schema(tool: Tool, is_required: bool) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object"}
    if tool.strict or is_required:
        schema |= tool.parameters or {"properties": {}}
        properties, required = schema.get("properties"), schema.get("required", [])
        is_plain = (
            schema.keys() <= _PLAIN_KEYWORDS and isinstance(properties, dict) and isinstance(required, list)
        )
        # JSON Schema allows extra keys by default, but a tool cannot use arguments that the model invents.
        if is_plain and all(isinstance(key, str) and key in schema["properties"] for key in required):
            schema["additionalProperties"] = False
    # A keyword that cannot be enforced is an error only for a `strict` tool.
    if not tool.strict:
        schema = _enforceable(schema)
    return schema | {"x-guidance": JSON_LAYOUT | {"lenient": not tool.strict}}


def _enforceable(schema: Any) -> Any:
    """Removes what even a lenient llguidance rejects, such as Zod's email pattern and int64's bounds."""
    if isinstance(schema, list):
        return list(map(_enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            value = {name: _enforceable(each) for name, each in value.items()}
        elif key in _SCHEMAS:
            value = _enforceable(value)
        is_huge = key in _BOUNDS and isinstance(value, int | float) and abs(value) > 2**53
        looks_around = key == "pattern" and isinstance(value, str) and _LOOKS_AROUND.search(value)
        if not (is_huge or looks_around):
            kept[key] = value
    return kept
