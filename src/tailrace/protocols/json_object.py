"""Reads an object inside a request one field at a time, as `JsonFields` reads the request itself."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tailrace.conversion import convert
from tailrace.errors import InvalidRequestError
from tailrace.types import invalid, require_neutral

# The prefix cache needs no marks.
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")


class JsonObject:
    """A field that is null is absent. `finish` refuses whatever nobody asked for."""

    def __init__(self, where: str, value: object) -> None:
        if not isinstance(value, dict):
            raise invalid(where, "an object", value)
        self.where = where
        self._unread = {name: item for name, item in value.items() if item is not None}

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def path(self, name: str) -> str:
        return f"{self.where}.{name}"

    def take(self, name: str, kind: Any = Any, default: Any = None) -> Any:
        if (value := self._unread.pop(name, None)) is None:
            return default
        try:
            return convert(value, kind)
        except msgspec.ValidationError as error:
            path = self.path(name)
            problem = str(error).replace("`$", f"`{path}")[:300]
            raise InvalidRequestError(f"Invalid '{path}': {problem}.", path) from None

    def require(self, name: str, kind: Any = Any) -> Any:
        if (value := self.take(name, kind)) is None:
            raise InvalidRequestError(f"'{self.path(name)}' is required.", self.path(name))
        return value

    def choose(self, name: str, *options: str, default: str | None = None) -> str:
        """Required, unless there is a default."""
        value = self.take(name)
        if value is None and default is not None:
            return default
        if value not in options:
            raise invalid(self.path(name), " or ".join(map(repr, options)), value)
        return str(value)

    def require_neutral(self, name: str, *neutral: object) -> None:
        require_neutral(self.path(name), self.take(name), *neutral)

    def finish(self) -> None:
        for name in self._unread:
            if name not in _CACHE_HINTS:
                path = self.path(name[:100])
                raise InvalidRequestError(f"Unknown field '{path}'.", path)


def objects(where: str, values: object) -> Iterator[JsonObject]:
    """Each is finished as the loop moves on from it."""
    if not isinstance(values, list):
        raise invalid(where, "a list of objects", values)
    for index, value in enumerate(values):
        each = JsonObject(f"{where}[{index}]", value)
        yield each
        each.finish()
