"""Reads a JSON request one field at a time, so that every error names its field."""

import codecs
import difflib
import re
from itertools import accumulate
from typing import Any

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.types import require_neutral

MAX_NESTING = 64
MAX_CONTAINERS = 2**18
# A number takes about 40 bytes once it is decoded.
MAX_VALUES = 2**21

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_FIELD_AT_END = re.compile(rb'"(\w{1,64})"\s*:\s*-?$')
_HALF_A_PAIR = re.compile(rb"\\u[dD][89abAB]\w\w(?!\\u[dD][c-fC-F])")


class JsonFields:
    """A field that is null is absent. `finish` refuses whatever nobody asked for."""

    def __init__(self, body: bytes) -> None:
        body = body.removeprefix(codecs.BOM_UTF8)
        check_structure(body)
        try:
            self._unread = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        except msgspec.ValidationError:
            raise InvalidRequestError("The request body must be a JSON object.") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise _malformed(body, error) from None
        self._known: list[str] = []

    def take(self, name: str, kind: Any = Any, default: Any = None) -> Any:
        self._known.append(name)
        raw = self._unread.pop(name, None)
        if raw is None or _is_null(raw):
            return default
        try:
            return msgspec.json.decode(raw, type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            problem = str(error).replace("`$", f"`{name}")[:300]
            raise InvalidRequestError(f"Invalid '{name}': {problem}.", name) from None

    def require(self, name: str, kind: Any = Any) -> Any:
        if (value := self.take(name, kind)) is None:
            raise InvalidRequestError(f"'{name}' is required.", name)
        return value

    def require_neutral(self, name: str, *neutral: object) -> None:
        require_neutral(name, self.take(name), *neutral)

    def finish(self) -> None:
        for name, raw in self._unread.items():
            if not _is_null(raw):
                name = name[:100]
                nearest = difflib.get_close_matches(name, self._known, n=1, cutoff=0.75)
                hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
                raise InvalidRequestError(f"Unknown field '{name}'.{hint}", name)


def _is_null(raw: msgspec.Raw) -> bool:
    return memoryview(raw)[0] == ord("n")


def check_structure(body: bytes) -> None:
    """Done on the bytes, because building millions of tiny lists would hold the GIL for seconds."""
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING and body.count(b",") < MAX_VALUES:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    # Dropping a pair of quotes never moves a mark into or out of a string.
    runs = marks.replace(b'""', b"").split(b'"', 4 * MAX_CONTAINERS)
    structure = b"".join(runs[::2])
    brackets = structure.replace(b",", b"")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise InvalidRequestError(f"The request body has over {MAX_CONTAINERS} arrays and objects.")
    if len(structure) - len(brackets) >= MAX_VALUES:
        raise InvalidRequestError(f"The request body has over {MAX_VALUES} values.")
    if max(accumulate(1 if mark in b"[{" else -1 for mark in brackets), default=0) > MAX_NESTING:
        raise InvalidRequestError(f"The request body is nested over {MAX_NESTING} levels deep.")


def _malformed(body: bytes, error: Exception) -> InvalidRequestError:
    """Explains two things that clients' own encoders write: NaN, and an emoji cut in half."""
    if where := re.search(r"\(byte (\d+)\)", str(error)):
        at = int(where[1])
        field = _FIELD_AT_END.search(body[max(0, at - 200) : at])
        if field and body.startswith((b"NaN", b"Infinity"), at):
            name = field[1].decode()
            return InvalidRequestError(f"'{name}' must be a finite number.", name)
    if half := _HALF_A_PAIR.search(body):
        return InvalidRequestError(f"The request body has a lone surrogate at byte {half.start()}.")
    return InvalidRequestError(f"The request body is not valid JSON in UTF-8: {error}.")
