"""Reads the calls that follow a trigger, in each family's syntax.

Models stray from their format, so these accept more than is ever written. Whatever turns out not to be
a call is left held in the cursor, and becomes text.
"""

import re
from collections.abc import Callable, Collection

import msgspec

from tailrace.text.parts import CallArguments, CallStart, Cursor, Part, Read, new_call_id
from tailrace.text.tools.definitions import NAME_CHARACTER

DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"
DEEPSEEK_CALLS_END = DEEPSEEK_CALLS.replace("begin", "end")
DEEPSEEK_CALL = DEEPSEEK_CALLS.replace("calls", "call")
DEEPSEEK_CALL_END = DEEPSEEK_CALL.replace("begin", "end")
DEEPSEEK_SEPARATOR = DEEPSEEK_CALLS.replace("calls▁begin", "sep")

_NAME = re.compile(NAME_CHARACTER + "*")
_ARGUMENT_KEYS = ("arguments", "parameters")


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
        """JSON objects, in a list or not. If `unmarked`, they may as well be the answer itself."""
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
    """Some models write their arguments as a string of JSON, or null for none."""
    text = "{}" if text in ("null", '""') else (_string(text) or text).strip()
    return text if text.startswith("{") else None
