"""Typed access to the keys of a JSON file, with errors that name the file and the key."""

import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from tailrace.checkpoint.files import is_present, read_json
from tailrace.conversion import convert
from tailrace.errors import CheckpointError

_REQUIRED: Any = object()


class Settings(Mapping[str, Any]):
    """A read-only JSON object. `origin` is the file that errors name."""

    def __init__(self, values: Mapping[str, Any], origin: str | Path = "config.json") -> None:
        self._values = dict(values)
        self.origin = str(origin)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(read_json(path), path)

    @classmethod
    def read_if_present(cls, path: Path) -> Self:
        return cls.read(path) if is_present(path) else cls({}, path)

    def value(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The key's value as `kind`, a type that msgspec converts to. A null does not select the default."""
        if key not in self._values:
            if default is _REQUIRED:
                raise CheckpointError(f"{self.origin} lacks the key '{key}'.")
            return default
        try:
            return convert(self._values[key], kind)
        except msgspec.ValidationError as error:
            found = reprlib.repr(self._values[key])
            raise CheckpointError(f"{self.origin}: '{key}' cannot be {found}. {error}.") from None

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._values!r})"
