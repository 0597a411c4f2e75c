"""The records of a JSON, CSV or text file, each with the line that it starts on."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tailrace.bench.errors import DatasetError
from tailrace.checkpoint import read_text
from tailrace.errors import CheckpointError

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte order marks.
_DELIMITERS = ",;\t|"


class Record(NamedTuple):
    place: str
    """Such as `data.jsonl, line 3`, for errors."""
    fields: dict[str, Any]


def json_records(path: Path) -> Iterator[Record]:
    """Objects one after another, as in JSON Lines, or in one array."""
    text, decoder = _read(path), json.JSONDecoder()
    position, line = 0, 1

    def move_to(end: int) -> str:
        """Skips the space after `end` too, and returns the next character."""
        nonlocal position, line
        start, position = position, _SPACE.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", start, position)
        return text[position : position + 1]

    following = move_to(0)
    if in_array := following == "[":
        following = move_to(position + 1)
    while following and not (in_array and following == "]"):
        place = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise DatasetError(f"{place}: the row is not valid JSON: {error.msg} ({where}).") from None
        except (ValueError, RecursionError):
            raise DatasetError(f"{place}: the row is nested too deeply, or has a huge number.") from None
        if not isinstance(value, dict):
            raise DatasetError(f"{place}: a row must be a JSON object, in braces.")
        yield Record(place, value)
        if (following := move_to(end)) == ",":
            following = move_to(position + 1)
    if in_array and not following:
        raise DatasetError(f"{path}, line {line}: the file ends inside its array.")
    if in_array and move_to(position + 1):
        raise DatasetError(f"{path}, line {line}: there is text after the array.")


def csv_records(path: Path, key: str) -> Iterator[Record]:
    """The header is the first row that has the column `key`, which also tells the delimiter."""
    text = _read(path)
    csv.field_size_limit(2**31 - 1)
    lines = text.split("\n")
    header_index, delimiter, names = _find_header(path, lines, key)
    body = io.StringIO("\n".join(lines[header_index + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        place = f"{path}, line {header_index + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DatasetError(f"{place}: the row's quotes are unbalanced ({error}).") from None
        if cells is None:
            return
        cells = [cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            counts = f"{len(cells)} cells, and the header {len(names)}"
            raise DatasetError(f"{place}: the row has {counts}. Quote text that holds {delimiter!r}.")
        if any(cells) and cells[: len(names)] != names:
            yield Record(place, dict(zip(names, cells + [""] * len(names), strict=False)))


def text_records(path: Path, key: str) -> Iterator[Record]:
    """Each line that is not blank, under `key`."""
    for number, line in enumerate(_read(path).split("\n"), start=1):
        if text := line.lstrip("\ufeff").strip():
            yield Record(f"{path}, line {number}", {key: text})


def _read(path: Path) -> str:
    try:
        return read_text(path)
    except CheckpointError as error:
        raise DatasetError(str(error)) from None


def _find_header(path: Path, lines: list[str], key: str) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS if key in line else "":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if key in (names := [cell.strip() for cell in cells]):
                if names.count(key) > 1:
                    raise DatasetError(f"{path}, line {index + 1}: two columns are named {key!r}.")
                return index, delimiter, names
    first = next(filter(str.strip, lines), "")
    raise DatasetError(f"{path} has no column {key!r}. Its first row is {first[:200]!r}.")
