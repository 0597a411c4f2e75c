"""Parses tool calls as they are generated, by the description of their format.

Models stray from their format, so closing text is optional and whitespace is free. Whatever turns out not to
be a call is left in the cursor, and is emitted as text.
"""

import re
from collections.abc import Callable, Mapping
from itertools import filterfalse

import msgspec

from tailrace.text.parts import CallArguments, CallStart, Cursor, Part, Read, Sink, new_call_id
from tailrace.text.syntax import KEY, NAME, TAG, TYPE, drop, match, match_loosely, units_of
from tailrace.text.tools.formats import JSON_TYPES, CallFormat, Envelope, KeyedArguments
from tailrace.text.tools.values import (
    MAX_DEPTH,
    LiteralReader,
    Schema,
    branches,
    escaped,
    item,
    member,
    typed,
    types_of,
)

_ARGUMENT_KEYS = ("arguments", "parameters")
_BARE_KEY = re.compile(r"[\w $@#./-]+(\[\])?")
_PLAIN_KEY = re.compile(r"[\w$.-]*")
_STRING = frozenset({"string"})


class CallReader:
    def __init__(self, cursor: Cursor, emit: Callable[[Part], None], schemas: Mapping[str, Schema]) -> None:
        """`schemas` has the schema of each tool's arguments, by the tool's name."""
        self.count = 0
        self._cursor = cursor
        self._emit = emit
        self._schemas = schemas

    def section(self, form: CallFormat, *, unmarked: bool = False) -> Read[bool]:
        """Parses the calls that follow a trigger. If `unmarked`, none came, so they may be the answer."""
        cursor, count, before = self._cursor, self.count, form.lead
        while (yield from cursor.attempt(self._call(form, before, unmarked))):
            if form.trigger and form.trigger in form.separator:
                break
            before = form.separator
        if self.count == count:
            return form.also is not None and (yield from self.section(form.also, unmarked=unmarked))
        yield from drop(cursor, form.end)
        return True

    def _call(self, form: CallFormat, before: str, unmarked: bool) -> Read[bool]:
        cursor, found = self._cursor, dict[str, str]()
        if unmarked and not self.count:
            if not (yield from match(cursor, before)):
                return False
        else:
            yield from match_loosely(cursor, before)
        if envelope := form.envelope:
            if not (yield from match(cursor, envelope.before)) or not (
                yield from self._objects(envelope, unmarked)
            ):
                return False
            yield from drop(cursor, envelope.after)
            return True

        # A JSON object shows where the arguments begin, so the text between it and the name is optional.
        units = units_of(form.head)
        named = next(at for at, unit in enumerate(units) if NAME in unit) + 1
        required = form.head if form.keyed else "".join(units[:named])
        if not (yield from match(cursor, required, found)) or (unmarked and found[NAME] not in self._schemas):
            return False
        if form.keyed:
            schema = self._schemas.get(found[NAME], {})
            reader = _KeyedReader(cursor, form.keyed, form.tail + form.end, schema)
            if not (yield from cursor.look(reader.is_boundary(may_be_cut=False))):
                return False
            self._start(found[NAME])
            yield from reader.arguments(self._add_arguments)
        else:
            yield from match_loosely(cursor, "".join(units[named:]))
            if not (yield from self._json_arguments(found[NAME])):
                return False
        yield from drop(cursor, form.tail)
        return True

    def _objects(self, envelope: Envelope, unmarked: bool) -> Read[bool]:
        """Parses calls written as JSON objects, in a list or not."""
        cursor, count = self._cursor, self.count
        is_list = not unmarked and (yield from self._after_spaces("["))
        while (yield from self._object(envelope, unmarked)):
            yield from drop(cursor, ",;")
        if is_list and self.count > count:
            yield from cursor.closer("]")
        return self.count > count

    def _object(self, envelope: Envelope, unmarked: bool) -> Read[bool]:
        cursor, count = self._cursor, self.count
        name = early_arguments = None
        if not (yield from cursor.attempt(self._after_spaces("{"))):
            return False
        while True:
            key = _string((yield from self._value()))
            if key is None or not (yield from self._after_spaces(":")):
                return False
            if self.count > count:
                yield from self._value()
                cursor.release()
            elif key in ("name", envelope.name_key):
                name = _string((yield from self._value()))
                if not name or (unmarked and name not in self._schemas):
                    return False
            elif key in (*_ARGUMENT_KEYS, envelope.arguments_key):
                if name is None or not (yield from self._json_arguments(name)):
                    early_arguments = yield from self._value()
            elif unmarked and key not in ("type", "id"):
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

    def _json_arguments(self, name: str) -> Read[bool]:
        """Streams the arguments as they come, if an object is next."""
        yield from self._cursor.spaces()
        if (yield from self._cursor.peek()) != "{":
            return False
        self._start(name)
        yield from self._cursor.json_value(self._add_arguments)
        return True

    def _start(self, name: str) -> None:
        self._cursor.release()
        self._emit(CallStart(self.count, new_call_id(), name))
        self.count += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            self._emit(CallArguments(self.count - 1, text))

    def _after_spaces(self, marker: str) -> Read[str]:
        yield from self._cursor.spaces()
        return (yield from self._cursor.literal(marker))

    def _value(self) -> Read[str]:
        yield from self._cursor.spaces()
        return (yield from self._cursor.json_text())


class _KeyedReader:
    """Parses one call's keyed arguments into a JSON object. Strings stream, and other values come whole."""

    def __init__(self, cursor: Cursor, keyed: KeyedArguments, after: str, schema: Schema) -> None:
        self._cursor = cursor
        self._keyed = keyed
        self._root = schema
        self._literals = LiteralReader(cursor, keyed.quote)
        self._odd_keys = self._odd_keys_of(schema)
        first = [unit for unit in units_of(after) if not unit.isspace()][:1]
        self._after = tuple(dict.fromkeys([*first, *TAG.findall(after)]))
        """What shows that the arguments have ended."""

    def arguments(self, sink: Sink) -> Read[None]:
        """A cut or malformed value leaves the JSON unfinished, so that no client runs the call."""
        sink("{")
        comma = ""
        while found := (yield from self._cursor.attempt(self._opening(self._odd_keys))):
            self._cursor.release()
            sink(f'{comma}"{escaped(found[KEY])}": ')
            comma = ", "
            schema = member(self._root, found[KEY], self._root)
            read = (
                self._literal(found[KEY], schema, sink)
                if self._keyed.quote
                else self._raw(found, schema, sink, 0)
            )
            is_whole = yield from read
            self._cursor.release()
            if not is_whole:
                return
        yield from drop(self._cursor, self._keyed.separator)
        if (yield from self._cursor.look(self._is_end())):
            sink("}")

    def is_boundary(self, may_be_cut: bool = True) -> Read[bool]:
        """Whether another argument or the end of the call is next."""
        cursor = self._cursor
        if (yield from cursor.attempt(self._opening(self._odd_keys))):
            return True
        yield from match_loosely(cursor, self._keyed.separator)
        yield from cursor.spaces()
        if (yield from cursor.literal(*self._after)):
            return True
        if may_be_cut:
            for marker in (*self._after, self._keyed.opening.strip().partition(KEY)[0] + KEY):
                if (yield from cursor.ends_within(marker)):
                    return True
        return False

    def _is_end(self) -> Read[bool]:
        yield from self._cursor.spaces()
        if (yield from self._cursor.literal(*self._after)):
            return True
        for marker in self._after or (" ",):
            if (yield from self._cursor.ends_within(marker)):
                return True
        return not self._after

    def _odd_keys_of(self, schema: object) -> list[str]:
        """The schema's keys that could be taken for syntax, such as `size (cm)`, with the longest first."""
        listed = (each.get("properties") for each in branches(schema, self._root) if each["type"] == "object")
        keys = {key for each in listed if isinstance(each, Mapping) for key in map(str, each)}
        return sorted(filterfalse(_PLAIN_KEY.fullmatch, keys), key=len, reverse=True)

    def _opening_with(self, keys: list[str]) -> Read[dict[str, str]]:
        cursor, found = self._cursor, dict[str, str]()
        before, _, after = self._keyed.opening.partition(KEY)
        if not (yield from match(cursor, before, found)):
            return {}
        yield from cursor.spaces()
        key = yield from cursor.literal(*keys)
        return found | {KEY: key} if key and (yield from match(cursor, after, found)) else {}

    def _opening(self, odd_keys: list[str]) -> Read[dict[str, str]]:
        found: dict[str, str] = {}
        yield from match_loosely(self._cursor, self._keyed.separator)
        if odd_keys and (known := (yield from self._cursor.attempt(self._opening_with(odd_keys)))):
            return known
        is_there = yield from match(self._cursor, self._keyed.opening, found)
        # Where a tag is only `<KEY>`, a closing tag looks like one too.
        if not is_there or found[KEY].startswith("/"):
            return {}
        return found if not self._keyed.quote or _BARE_KEY.fullmatch(found[KEY]) else {}

    def _literal(self, key: str, schema: object, sink: Sink) -> Read[bool]:
        closing = self._keyed.closing.replace(KEY, key)

        def is_end() -> Read[bool]:
            yield from match_loosely(self._cursor, closing)
            return (yield from self.is_boundary())

        if quote := (yield from self._literals.open_string()):
            sink('"')
            if not (yield from self._literals.string(quote, lambda text: sink(escaped(text)), is_end)):
                return False
            sink('"')
        elif (value := (yield from self._literals.value())) and (yield from self._cursor.peek()):
            is_text = types_of(schema, self._root) == _STRING and value[0] not in '"[{' and value != "null"
            sink(f'"{value}"' if is_text else value)
        else:
            return False
        yield from match_loosely(self._cursor, closing)
        return True

    def _raw(self, found: dict[str, str], schema: object, sink: Sink, depth: int) -> Read[bool]:
        keyed, types = self._keyed, types_of(schema, self._root)
        closing = keyed.closing.replace(KEY, found[KEY])
        if TYPE in found:
            said = {
                kind for kind, word in zip(JSON_TYPES, keyed.type_words, strict=True) if word == found[TYPE]
            }
            types = types & said or types
        may_nest = keyed.item_key and types & {"array", "object"} and depth < MAX_DEPTH
        if may_nest and (yield from self._cursor.look(self._opening(self._odd_keys_of(schema)))):
            return (yield from self._nested(schema, types, closing, sink, depth))
        if keyed.wrapper and (yield from self._cursor.literal(keyed.wrapper[0])):
            closing, types = keyed.wrapper[1] + closing, types & _STRING or types
        if types == _STRING:
            sink('"')
            is_whole = yield from self._text(closing, lambda text: sink(escaped(text)), depth)
            sink('"' if is_whole else "")
            return is_whole
        pieces: list[str] = []
        if not (yield from self._text(closing, pieces.append, depth)):
            return False
        text = "".join(pieces)
        if keyed.item_key and not text and "string" not in types:
            text = "[]" if "array" in types else "{}" if "object" in types else "null"
        options = [each for each in branches(schema, self._root) if each["type"] in types]
        sink(typed(text, options or [{"type": kind} for kind in types], keyed.python_constants))
        return True

    def _text(self, closing: str, sink: Sink, depth: int) -> Read[bool]:
        """A value may contain its own closing tag, so only one that is followed by more syntax ends it."""
        cursor = self._cursor
        while marker := (yield from cursor.until((closing, closing.lstrip()), sink)):
            cursor.release()
            if depth or (yield from cursor.look(self.is_boundary())):
                return True
            sink(marker)
        return False

    def _nested(
        self, schema: object, types: frozenset[str], closing: str, sink: Sink, depth: int
    ) -> Read[bool]:
        cursor, members, is_array = self._cursor, list[str](), None
        odd_keys = self._odd_keys_of(schema)
        while found := (yield from cursor.attempt(self._opening(odd_keys))):
            cursor.release()
            if is_array is None:
                is_array = "array" in types and ("object" not in types or found[KEY] == self._keyed.item_key)
            pieces = [] if is_array else [f'"{escaped(found[KEY])}": ']
            inner = item(schema, self._root) if is_array else member(schema, found[KEY], self._root)
            if not (yield from self._raw(found, inner, pieces.append, depth + 1)):
                return False
            members.append("".join(pieces))
        if not (yield from match(cursor, closing)):
            return False
        sink(f"[{', '.join(members)}]" if is_array else f"{{{', '.join(members)}}}")
        return True


def _string(text: str) -> str | None:
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return None


def _as_object(text: str) -> str | None:
    """Normalizes arguments to a JSON object. Some models write them as a JSON string, or as null."""
    text = "{}" if text in ("null", '""') else (_string(text) or text).strip()
    return text if text.startswith("{") else None
