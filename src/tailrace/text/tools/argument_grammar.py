"""The grammar of a tool's arguments, in the syntax of the model's calls.

llguidance enforces a schema on JSON alone. So here a schema's structure is followed as far as the syntax
differs from JSON, and llguidance takes each value that is JSON.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.text.grammar import JSON_LAYOUT, quoted
from tailrace.text.json_schema import enforceable
from tailrace.text.syntax import KEY
from tailrace.text.tools.definitions import Tool
from tailrace.text.tools.formats import PYTHON_QUOTES, KeyedArguments
from tailrace.text.tools.rules import ANYTHING, Rules, without
from tailrace.text.tools.values import REPEATED, branches

Json = dict[str, Any]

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
_NOT_FOLLOWED = {
    "object": ("patternProperties", "minProperties", "maxProperties"),
    "array": ("prefixItems",),
}
_MOST_ITEMS = 1024
_ANY_KEY = r"[A-Za-z0-9_$][A-Za-z0-9_.$-]*"
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|\d{4}-(0[13-9]|1[0-2])-(29|30)|\d{4}-(0[13578]|1[02])-31"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?)*"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LEAP_DAY = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "duration": r"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))?"
    r"|T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "ipv6": r"([0-9a-fA-F]{1,4}:){7}[0-9a-fA-F]{1,4}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*(#[\w.~:/?@!$&'()*+,;=-]*)?",
}
# After `enforceable`, every reference has this form.
_REFERENCE = re.compile(r'"\$ref": "#/\$defs/(\d+)"')
_REGEX_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def arguments_schema(tool: Tool, is_required: bool) -> Json:
    """Returns what to enforce: the tool's schema if it is strict or required, else any object."""
    schema: Json = {"type": "object"}
    if tool.strict or is_required:
        schema |= tool.parameters or {"properties": {}}
        properties, required = schema.get("properties"), schema.get("required", [])
        is_plain = (
            schema.keys() <= _PLAIN_KEYWORDS and isinstance(properties, dict) and isinstance(required, list)
        )
        # JSON Schema allows extra keys by default, but a tool cannot use arguments that the model invents.
        if is_plain and all(isinstance(key, str) and key in schema["properties"] for key in required):
            schema["additionalProperties"] = False
    try:
        return enforceable(schema, strict=tool.strict) | {
            "x-guidance": JSON_LAYOUT | {"lenient": not tool.strict}
        }
    except ValueError as error:
        raise _refusal(tool, str(error)) from None


def arguments_rule(rules: Rules, keyed: KeyedArguments | None, tool: Tool, is_required: bool) -> str:
    schema = arguments_schema(tool, is_required)
    if keyed is None:
        return rules.rule(f"%json {json.dumps(schema)}")
    try:
        return _KeyedGrammar(rules, keyed, tool, schema).arguments()
    except RecursionError:
        raise _refusal(tool, "its objects nest too deeply") from None


class _KeyedGrammar:
    def __init__(self, rules: Rules, keyed: KeyedArguments, tool: Tool, root: Json) -> None:
        self._rules = rules
        self._keyed = keyed
        self._tool = tool
        self._root = root
        self._own_quote = keyed.quote not in ("", *PYTHON_QUOTES)
        self._containers: dict[str, str] = {}

    def arguments(self) -> str:
        objects = [each for each in branches(self._root, self._root) if each["type"] == "object"]
        return self._either([self._container(each) for each in objects])

    def _container(self, schema: Json) -> str:
        """The members of an object or an array. Its rule is named first, since schemas may recur."""
        text = json.dumps(schema, sort_keys=False)
        if text not in self._containers:
            self._containers[text] = name = f"members_{len(self._rules.lines)}"
            at = len(self._rules.lines)
            self._rules.lines.append("")
            if self._tool.strict and (
                found := schema.keys() & {"enum", REPEATED, *_NOT_FOLLOWED[schema["type"]]}
            ):
                raise _refusal(
                    self._tool, f"'{min(found)}' cannot be enforced in this model's syntax for calls"
                )
            body = self._properties(schema) if schema["type"] == "object" else self._items(schema)
            self._rules.lines[at] = f"{name}: {body}"
        return self._containers[text]

    def _properties(self, schema: Json) -> str:
        rules, separator = self._rules, self._rules.fixed(self._keyed.separator)
        required = [each for each in schema.get("required", ()) if isinstance(each, str)]
        others = schema.get("additionalProperties", True)
        properties = dict(schema.get("properties") or {})
        properties |= {key: others for key in required if key not in properties}
        # `alone` is the rest of the members if none has come yet, and `after` if one has.
        alone = after = '""'
        if others is not False and not (properties and self._tool.strict):
            member = self._member(None, others)
            after = rules.rule(f"({separator} {member})*")
            alone = rules.rule(f"({member} {after})?")
        for key in reversed(sorted(properties, key=str.lower) if self._keyed.sorts_keys else properties):
            if not branches(properties[key], self._root) and key not in required:
                continue
            member = self._member(key, properties[key])
            is_optional = key not in required
            alone = rules.rule(f"{member} {after}" + f" | {alone}" * is_optional)
            after = rules.rule(f"({separator} {member}){'?' * is_optional} {after}")
        return alone

    def _items(self, schema: Json) -> str:
        items = schema.get("items", True)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0 or not (least or branches(items, self._root)):
            return '""'
        member = self._member(self._keyed.item_key, items) if self._keyed.item_key else self._value(items)
        count = (
            f"{{{max(least - 1, 0)},{'' if most is None else max(least, min(int(most), _MOST_ITEMS)) - 1}}}"
        )
        return (
            f"({member} ({self._rules.fixed(self._keyed.separator)} {member}){count}){'' if least else '?'}"
        )

    def _member(self, key: str | None, schema: object) -> str:
        """A key of None stands for any key."""
        keyed, options = self._keyed, []
        closing = keyed.closing.replace(KEY, KEY if key is None else key)
        for each in branches(schema, self._root):
            opening = self._with_key(keyed.opening_of(each["type"]), key)
            if each["type"] == "string" and not keyed.quote:
                start, has_key, rest = closing.partition(KEY)
                text = self._text(each, start)
                if keyed.wrapper:
                    before, after = keyed.wrapper
                    text = f"({text} | {self._rules.fixed(before)} {self._text(each, after + start)})"
                value = f"{text} {self._with_key(has_key + rest, key)}"
            else:
                value = f"{self._single(each)} {self._with_key(closing, key)}"
            options.append(f"{opening} {value}")
        return self._either(options)

    def _with_key(self, pattern: str, key: str | None) -> str:
        if key is not None:
            return self._rules.fixed(pattern.replace(KEY, key))
        return f" {self._rules.terminal(f'/{_ANY_KEY}/')} ".join(map(self._rules.fixed, pattern.split(KEY)))

    def _value(self, schema: object) -> str:
        return self._either([self._single(each) for each in branches(schema, self._root)])

    def _single(self, schema: Json) -> str:
        """A value of one type, other than a string without quotes."""
        keyed, kind = self._keyed, schema["type"]
        if kind == "string" and self._own_quote:
            return f"{self._rules.fixed(keyed.quote)} {self._text(schema, keyed.quote)}"
        if kind in ("object", "array") and keyed.item_key:
            return self._container(schema)
        if kind in ("object", "array") and self._own_quote:
            start, end = map(quoted, "{}" if kind == "object" else "[]")
            return f"{start} {self._container(schema)} {end}"
        if kind in ("boolean", "null") and keyed.python_constants:
            values = schema.get("enum", [True, False] if kind == "boolean" else [None])
            return self._either([quoted(spell(each)) for each in values for spell in (str, json.dumps)])
        if kind == "null" and keyed.item_key:
            return '"null"?'
        return self._rules.rule(f"%json {self._standalone(schema)}")

    def _standalone(self, schema: Json) -> str:
        """A part of the root schema as a schema of its own, with the definitions that it uses."""
        part = {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}
        if repeated := part.pop(REPEATED, None):
            part["allOf"] = repeated
        part["x-guidance"] = self._root["x-guidance"]
        definitions, used, waiting = self._root.get("$defs", {}), dict[str, Any](), [part]
        while waiting:
            for name in _REFERENCE.findall(json.dumps(waiting.pop())):
                if name in definitions and name not in used:
                    used[name] = definitions[name]
                    waiting.append(used[name])
        return json.dumps(part | ({"$defs": used} if used else {}))

    def _text(self, schema: Json, closing: str) -> str:
        """A string's own characters, and then its closing text."""
        rules = self._rules
        if "enum" in schema:
            return self._either([rules.fixed(each + closing) for each in schema["enum"]])
        parts = [schema, *schema.get(REPEATED, ())] if self._tool.strict else []
        clauses = [clause for part in parts for clause in _string_clauses(part)]
        text = rules.terminal(" & ".join([*clauses, without(closing.lstrip())])) if clauses else ANYTHING
        # Free text could run past a closing tag that comes without its whitespace, where the parser stops.
        return rules.through(closing if clauses else closing.lstrip(), text)

    def _either(self, options: list[str]) -> str:
        if not options:
            raise _refusal(self._tool, "no value fits a part of it")
        return self._rules.rule(" | ".join(options))


def _string_clauses(schema: Mapping[str, Any]) -> Iterator[str]:
    from llguidance import regex_to_lark

    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        yield f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/"
    for regex in _FORMATS.get(schema.get("format", "")), "pattern" in schema and _whole(schema["pattern"]):
        if regex:
            yield f"/{regex_to_lark(regex, 'dw')}/"


def _whole(pattern: str) -> str:
    """Turns a schema's pattern, which may match anywhere unless it is anchored, into a regex of the whole
    text.
    """
    options: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    return "|".join(
        "(?s:.*)" * (each[:1] != ["^"])
        + "".join(piece for piece in each if piece not in ("^", "$"))
        + "(?s:.*)" * (each[-1:] != ["$"])
        for each in options
    )


def _refusal(tool: Tool, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"The schema of the tool {tool.name!r} cannot be compiled: {reason}", "tools")
