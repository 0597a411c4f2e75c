"""The input file: a request on each line."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from tailrace.conversion import decode_text
from tailrace.errors import ConfigError

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank")

# Concatenated files keep their byte order marks, each at the start of a line.
_PADDING = "\ufeff \t\n"
_NOT_A_REQUEST = (msgspec.MsgspecError, RecursionError)


class Row(NamedTuple):
    line: int
    key: str
    """A hash of the line's text, and its number. It ties a result to the row that it answers."""
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    model: object = None
    fault: str | None = None
    """Why the line is not a valid request."""


class _Request(msgspec.Struct, forbid_unknown_fields=True):
    custom_id: str
    url: str
    body: msgspec.Raw
    """As it was written, so that the handlers see what they would over HTTP."""
    method: Literal["POST", "post"] = "POST"


class _Named(msgspec.Struct):
    custom_id: str


class _Body(msgspec.Struct):
    stream: Any = None
    model: Any = None


def read_rows(path: Path) -> list[Row]:
    """All at once, so that the file may be a pipe, or change while the job runs."""
    rows, first_lines = [], dict[str, int]()
    for number, text in _lines(path):
        row = _parse(number, text)
        if row.fault is None and (first := first_lines.setdefault(str(row.custom_id), number)) != number:
            # Without the id, or a reader that looks results up by it would lose the first row's.
            row = row._replace(
                custom_id=None, fault=f"line {first} has the same custom_id, {row.custom_id!r:.200}"
            )
        rows.append(row)
    if not rows:
        raise ConfigError(f"{path} has no requests.")
    if all(row.fault for row in rows):
        raise ConfigError(
            f"No line of {path} is a request, which is a JSON object with custom_id, method, url and body. "
            f"Line {rows[0].line}: {rows[0].fault}."
        )
    return rows


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    # Undecodable bytes are kept as surrogates, so that only the rows that have them fail.
    lines = decode_text(data, path, ConfigError, errors="surrogateescape").split("\n")
    for number, line in enumerate(lines, start=1):
        if text := line.strip(_PADDING):
            yield number, text


def _parse(number: int, text: str) -> Row:
    data = text.encode(errors="replace")
    key = f"{hashlib.sha256(data).hexdigest()[:12]}_{number}"
    try:
        text.encode()
        request = msgspec.json.decode(data, type=_Request)
        if request.url not in URLS:
            fault = f"url is {request.url!r:.100}, but must be one of {', '.join(URLS)}"
        elif bytes(request.body)[:1] != b"{":
            fault = "body must be an object"
        elif (body := msgspec.json.decode(request.body, type=_Body)).stream:
            fault = "a batch cannot stream, so leave out body.stream"
        else:
            return Row(number, key, request.custom_id, request.url, bytes(request.body), body.model)
    except UnicodeEncodeError:
        fault = "the text is not UTF-8. Save the file as UTF-8"
    except _NOT_A_REQUEST as error:
        fault = str(error)[:300]
    try:
        custom_id = msgspec.json.decode(data, type=_Named).custom_id
    except _NOT_A_REQUEST:
        custom_id = None
    return Row(number, key, custom_id, fault=fault)
