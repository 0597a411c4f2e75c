"""Reading a model's text and JSON files, with typed access to keys and errors that name the file."""

import json
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

import msgspec

from tailrace.conversion import convert, decode_text
from tailrace.errors import CheckpointError

_TEXT_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)

_REQUIRED: Any = object()

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tekken.json", "tokenizer.model", "tiktoken.model")
"""A folder has a tokenizer if it has one of these."""


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with every line ending as a newline."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_lfs_pointer(path, data)
    return decode_text(data, path, CheckpointError)


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object. `Infinity` and `NaN` are accepted, because transformers writes them."""
    text = read_text(path)
    if not text.strip():
        raise CheckpointError(f"{path} is empty.")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"{path} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})."
        ) from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def is_present(path: Path) -> bool:
    """True for a broken link too: an optional file that was lost must fail its read, not be skipped."""
    return path.is_symlink() or path.exists()


def check_inside(origin: str | Path, name: str) -> None:
    """Checks a path that the file `origin` gives. Links are not resolved: the hub cache uses them."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
        raise CheckpointError(f"{origin} names {name!r}, which is not a file inside the model's folder.")


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs."):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def check_for_transformers(path: Path) -> None:
    """transformers reads only plain UTF-8, and its errors name either the file or the cause."""
    if not path.is_file():
        return
    (read_json if path.suffix == ".json" else read_text)(path)
    with path.open("rb") as file:
        start = file.read(4)
    if json.detect_encoding(start) != "utf-8":
        raise CheckpointError(
            f"{path} is read by transformers, so it must be saved as UTF-8 without a byte order mark."
        ) from None


def check_text_files(folder: Path) -> None:
    """Looks for the file at fault, once transformers has failed to load a tokenizer or a processor."""
    for pattern in _TEXT_FILES:
        for path in sorted(folder.glob(pattern)):
            check_for_transformers(path)


def unreadable(path: Path, error: OSError) -> CheckpointError:
    if isinstance(error, FileNotFoundError):
        return CheckpointError(f"{path} is {'a broken link' if path.is_symlink() else 'missing'}.")
    return CheckpointError(f"{path} cannot be read: {error.strerror}.")


def cut_short(path: Path, size: int, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{path} is cut short: it has {size:,} bytes and needs {needed:,}. Download or copy it again."
    )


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
