"""Turns the values of tagged, Python-style and Gemma-style arguments into JSON, by the tool's schema."""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

import msgspec

from tailrace.text.parts import Cursor, Read, Sink
from tailrace.text.tools.formats import JSON_TYPES, PYTHON_QUOTES, json_type

Schema = Mapping[str, Any]

MAX_DEPTH = 64
REPEATED = "x-repeated"
"""In a merged schema, a list of the keywords that it could not hold twice, each as a schema of its own."""
# These end cycles of references, and schemas whose parts multiply, before they can stall a stream.
_MAX_STEPS = 4096
_MAX_ENTRIES = 2**18
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BARE = re.compile(r"[^,:=()\[\]{}<\n]*")
_BARE_KEY = re.compile(r"[^:{}<\n]*")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_ESCAPES = {
    "n": "\n",
    "t": "\t",
    "r": "\r",
    "b": "\b",
    "f": "\f",
    "\n": "",
    **{each: each for each in "\\'\"/"},
}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = tuple("0123456789abcdefABCDEF")


def escaped(text: str) -> str:
    """Returns the text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def branches(schema: object, root: Schema) -> list[dict[str, Any]]:
    """Splits a schema into alternatives that each have one `type`, with references and unions resolved."""
    found: list[dict[str, Any]] = []
    waiting: deque[tuple[dict[str, Any], object]] = deque([({}, schema)])
    entries = 0
    for _ in range(_MAX_STEPS):
        if not waiting or entries > _MAX_ENTRIES:
            break
        outer, inner = waiting.popleft()
        if inner is False:
            continue
        rest = _merged(outer, inner)
        entries += sum(len(each) if isinstance(each, list | dict) else 1 for each in rest.values())
        union = next((key for key in ("anyOf", "oneOf") if isinstance(rest.get(key), list)), None)
        if isinstance(reference := rest.pop("$ref", None), str):
            waiting.append((rest, _resolved(reference, root)))
        elif union:
            options = rest.pop(union)
            waiting += [(rest, option) for option in options]
        elif isinstance(parts := rest.pop("allOf", None), list) and parts:
            waiting.append((rest | ({"allOf": parts[1:]} if parts[1:] else {}), parts[0]))
        else:
            found += _by_type(rest)
    return found


def types_of(schema: object, root: Schema) -> frozenset[str]:
    return frozenset(each["type"] for each in branches(schema, root)) or frozenset(JSON_TYPES)


def member(schema: object, key: str, root: Schema) -> object:
    """Returns the schema of an object's property."""
    options = []
    for each in branches(schema, root):
        if each["type"] == "object":
            properties = each.get("properties")
            if isinstance(properties, Mapping) and key in properties:
                options.append(properties[key])
            elif isinstance(others := each.get("additionalProperties"), Mapping):
                options.append(others)
    return {"anyOf": options} if options else {}


def item(schema: object, root: Schema) -> object:
    """Returns the schema of an array's items."""
    options = [each["items"] for each in branches(schema, root) if isinstance(each.get("items"), Mapping)]
    return {"anyOf": options} if options else {}


def typed(text: str, options: list[dict[str, Any]], is_python: bool) -> str:
    """Converts raw text to JSON: to a value that one of the branches allows, and else to a string."""
    may_be_text = any(each["type"] == "string" for each in options)
    value = text.strip() if _is_json(text) else None
    if value is None and (is_python or not may_be_text):
        value = _from_python(text, is_exact=may_be_text)
    kind = json_type(_ANY_JSON.decode(value)) if value else "string"
    # A value of the wrong type is passed on as the model meant it, for the tool to refuse.
    if value and kind != "string" and (not may_be_text or any(_fits(value, kind, each) for each in options)):
        return value
    return f'"{escaped(text)}"'


def _fits(value: str, kind: str, option: dict[str, Any]) -> bool:
    if kind != option["type"] and (kind, option["type"]) != ("integer", "number"):
        return False
    return not isinstance(listed := option.get("enum"), list) or json.loads(value) in listed


def _no_float(_: str) -> float:
    """Numbers are passed on as they were written, so only their type matters, even out of range."""
    return 0.0


def _from_python(text: str, is_exact: bool) -> str | None:
    """Reads a Python literal, which some templates write for lists and objects.

    With `is_exact`, only what a template would write counts, so that `[TODO]` and `(1)` stay text.
    """
    if is_exact and text.lstrip().startswith("("):
        return None
    cursor = Cursor()
    cursor.add(text)
    cursor.ended = True
    results = []

    def read() -> Read[None]:
        value = yield from LiteralReader(cursor, "'", takes_bare_strings=not is_exact).value()
        yield from cursor.spaces()
        results.append(None if (yield from cursor.peek()) else value)

    next(read(), None)
    return results[0]


def _is_json(text: str) -> bool:
    try:
        _ANY_JSON.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return True


_ANY_JSON = msgspec.json.Decoder(float_hook=_no_float)


def _by_type(schema: dict[str, Any]) -> list[dict[str, Any]]:
    if (given := schema.get("type")) == []:
        return []
    kinds = [each for each in (given if isinstance(given, list) else [given]) if each in JSON_TYPES]
    kinds += ["null"] if kinds and schema.pop("nullable", False) is True else []
    values = [schema.pop("const")] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return [schema | {"type": kind} for kind in kinds or JSON_TYPES]
    by_kind: dict[str, list[Any]] = {}
    for value in values:
        kind = json_type(value)
        if not kinds or kind in kinds or (kind == "integer" and "number" in kinds):
            by_kind.setdefault(kind, []).append(value)
    return [schema | {"type": kind, "enum": each} for kind, each in by_kind.items()]


def _merged(outer: dict[str, Any], inner: object) -> dict[str, Any]:
    """Returns one schema that asks for what both do."""
    if not isinstance(inner, Mapping):
        return dict(outer)
    merged = outer | dict(inner)
    deferred, repeated = list[object](), list[object]()
    for key in outer.keys() & inner.keys():
        match key, outer[key], inner[key]:
            case "required" | "allOf" | "x-repeated", list(one), list(other):
                merged[key] = one + other
            case "properties", dict(one), dict(other):
                both = {name: {"allOf": [one[name], other[name]]} for name in one.keys() & other.keys()}
                merged[key] = one | other | both
            case "enum", list(one), list(other):
                allowed = set(map(_comparable, other))
                merged[key] = [each for each in one if _comparable(each) in allowed]
            case "type", one, other:
                merged[key] = sorted(_kinds(one) & _kinds(other))
            case "anyOf" | "oneOf", one, _:
                deferred.append({key: one})
            case _, one, other if one != other:
                repeated.append({key: one})
    for key, more in ("allOf", deferred), (REPEATED, repeated):
        if more and isinstance(earlier := merged.get(key, []), list):
            merged[key] = earlier + more
    return merged


def _comparable(value: object) -> object:
    return (json.dumps(value, sort_keys=True),) if isinstance(value, list | tuple | dict) else value


def _kinds(given: object) -> set[str]:
    kinds = {each for each in (given if isinstance(given, list) else [given]) if each in JSON_TYPES}
    return kinds | {"integer"} if "number" in kinds else kinds


def _resolved(reference: str, root: Schema) -> object:
    found: object = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list) and step.isdecimal() and len(step) < 10 and int(step) < len(found):
            found = found[int(step)]
        else:
            found = found.get(step) if isinstance(found, Mapping) else None
    return found


class LiteralReader:
    """Reads values written as in JSON or Python, or with `quote` around strings and bare keys."""

    def __init__(self, cursor: Cursor, quote: str, *, takes_bare_strings: bool = True) -> None:
        self._cursor = cursor
        self._takes_bare_strings = takes_bare_strings
        self._quotes = ('"""', "'''", *PYTHON_QUOTES)
        self._raw_quote = "" if quote in PYTHON_QUOTES else quote

    def value(self, depth: int = 0) -> Read[str | None]:
        """Returns the value as JSON, or None if it is malformed or cut short."""
        cursor, pieces = self._cursor, list[str]()
        if quote := (yield from self.open_string()):
            is_whole = yield from self.string(quote, pieces.append)
            return f'"{escaped("".join(pieces))}"' if is_whole else None
        if bracket := (yield from cursor.literal(*_CLOSERS)):
            return (yield from self._container(bracket, depth + 1)) if depth < MAX_DEPTH else None
        if not (word := (yield from cursor.run(_BARE)).strip()):
            return None
        if word in _PYTHON_CONSTANTS or _is_json(word):
            return _PYTHON_CONSTANTS.get(word, word)
        return f'"{escaped(word)}"' if self._takes_bare_strings else None

    def open_string(self) -> Read[str]:
        """Consumes and returns an opening quote, if one is next."""
        yield from self._cursor.spaces()
        return (yield from self._cursor.literal(*filter(None, (self._raw_quote, *self._quotes))))

    def string(self, quote: str, sink: Sink, is_end: Callable[[], Read[bool]] | None = None) -> Read[bool]:
        """Sends the rest of a string to `sink`, and returns whether it was closed.

        `is_end` looks at what follows a quote, for models that leave quotes inside a string unescaped.
        """
        cursor = self._cursor
        markers = (quote,) if quote == self._raw_quote else (quote, "\\")
        while marker := (yield from cursor.until(markers, sink)):
            if marker == "\\":
                sink((yield from self._escape()))
            elif is_end is None or (yield from cursor.look(is_end())):
                return True
            else:
                sink(marker)
        return False

    def _escape(self) -> Read[str]:
        """As in Python, a backslash that begins no escape stays in the string."""
        cursor = self._cursor
        if letter := (yield from cursor.literal(*_ESCAPES)):
            return _ESCAPES[letter]
        return (yield from cursor.attempt(self._character())) or "\\"

    def _character(self) -> Read[str]:
        code = yield from self._code()
        if code is not None and 0xD800 <= code < 0xDC00 and (yield from self._cursor.literal("\\")):
            low = yield from self._code()
            is_pair = low is not None and 0xDC00 <= low < 0xE000
            code = 0x10000 + ((code - 0xD800) << 10) + (low or 0) - 0xDC00 if is_pair else None
        return "" if code is None or code > 0x10FFFF or 0xD800 <= code < 0xE000 else chr(code)

    def _code(self) -> Read[int | None]:
        if not (letter := (yield from self._cursor.literal(*_HEX_DIGITS))):
            return None
        digits = ""
        while len(digits) < _HEX_DIGITS[letter]:
            if not (digit := (yield from self._cursor.literal(*_HEX))):
                return None
            digits += digit
        return int(digits, 16)

    def _container(self, bracket: str, depth: int) -> Read[str | None]:
        cursor, members = self._cursor, list[str]()
        while not (yield from self._after_spaces(_CLOSERS[bracket])):
            if (value := (yield from self._key(depth) if bracket == "{" else self.value(depth))) is None:
                return None
            if bracket == "{":
                key = value if value.startswith('"') else f'"{escaped(value)}"'
                if not (yield from self._after_spaces(":")):
                    return None
                if (value := (yield from self.value(depth))) is None:
                    return None
                value = f"{key}: {value}"
            members.append(value)
            if not (yield from self._after_spaces(",")) and (yield from cursor.peek()) != _CLOSERS[bracket]:
                return None
        return f"{{{', '.join(members)}}}" if bracket == "{" else f"[{', '.join(members)}]"

    def _key(self, depth: int) -> Read[str | None]:
        """Where keys have no quotes, one may hold brackets and commas."""
        if not self._raw_quote or (yield from self._cursor.look(self.open_string())):
            return (yield from self.value(depth))
        word = (yield from self._cursor.run(_BARE_KEY)).strip()
        return f'"{escaped(word)}"' if word else None

    def _after_spaces(self, marker: str) -> Read[str]:
        yield from self._cursor.spaces()
        return (yield from self._cursor.literal(marker))
