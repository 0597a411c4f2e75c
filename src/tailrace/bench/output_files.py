"""The files that a command writes: checked before the work, and left as they are until it is done."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from tailrace.errors import ConfigError

STDOUT = Path("/dev/stdout")


def check_outputs(
    outputs: Mapping[str, Path | None], inputs: Mapping[str, Path | None] | None = None
) -> None:
    """`outputs` and `inputs` each map a flag to its path."""
    flags = {os.path.realpath(path): flag for flag, path in (inputs or {}).items() if path is not None}
    for flag, path in outputs.items():
        if path is None or path == STDOUT:
            continue
        real_path = os.path.realpath(path)
        with writing_to(path):
            if path.is_fifo() or path.is_char_device():  # Opening and closing a pipe would end its reader.
                continue
            if flags.setdefault(real_path, flag) != flag:
                raise ConfigError(f"{flags[real_path]} and {flag} are the same file, {path}.")
            existed = path.exists()
            path.open("ab").close()
            if not existed:
                os.unlink(real_path)


def write_json(path: Path, value: object) -> None:
    with writing_to(path), _open(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_text(path: Path, text: str) -> None:
    with writing_to(path), _open(path) as file:
        file.write(text.encode())


def write_json_lines(path: Path, values: Iterable[object]) -> None:
    with writing_to(path), _open(path) as file:
        file.writelines(msgspec.json.encode(value) + b"\n" for value in values)


def _open(path: Path) -> BinaryIO:
    # Opening standard output anew would empty a file that it is appended to.
    return open(os.dup(1), "wb") if path == STDOUT else path.open("wb")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
