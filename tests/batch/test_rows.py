"""Input files as people save them."""

import gzip
import json

import pytest

from tailrace.batch.rows import read_rows
from tailrace.errors import ConfigError
from tests.support.batches import row, write_rows

ROWS = [row("a", prompt="Grüße 🦀\u2028\x85"), row("ß")]
TEXT = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in ROWS)


def read(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    return read_rows(tmp_path / "in")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_encodings_and_line_ends_give_the_same_rows(tmp_path, encoding, end):
    rows = read(tmp_path, TEXT.replace("\n", end).encode(encoding))
    assert [(each.custom_id, json.loads(each.body)) for each in rows] == [
        (each["custom_id"], each["body"]) for each in ROWS
    ]
    assert rows == read(tmp_path, TEXT.encode())  # With their keys, so a file saved anew still resumes.


def test_blank_lines_joined_files_and_an_open_last_line(tmp_path):
    first, second = TEXT.split("\n")[:2]
    rows = read(tmp_path, f"\n \t\n{first}  \n\n\ufeff{second}".encode())
    assert [(each.line, each.custom_id, each.fault) for each in rows] == [(3, "a", None), (5, "ß", None)]


def test_a_line_in_a_legacy_encoding_is_never_guessed_at(tmp_path):
    text = "\n".join(json.dumps(row(name, prompt=word), ensure_ascii=False) for name, word in ("ax", "bé"))
    plain, accented = read(tmp_path, text.encode("cp1252"))
    assert plain.fault is None
    assert accented.custom_id == "b" and "not UTF-8" in accented.fault


@pytest.mark.parametrize(
    ("line", "custom_id", "words"),
    [
        ('{"custom_id": "x", "url"', None, "truncated"),
        ("[1]", None, "Expected `object`"),
        ('{"custom_id": "x", "body": ' + "[" * 100_000, None, "recursion"),
        (row("x") | {"custom_id": 7}, None, "custom_id"),
        ({"url": "/v1/completions", "body": {}}, None, "custom_id"),
        (row("x") | {"method": "GET"}, "x", "method"),
        (row("x") | {"headers": {}}, "x", "headers"),
        (row("x") | {"body": "text"}, "x", "body must be an object"),
        (row("x", "/v1/models"), "x", "/v1/chat/completions"),
        (row("x", stream=True), "x", "cannot stream"),
        (row("good"), None, "line 1 has the same custom_id, 'good'"),
    ],
    ids=range(11),
)
def test_a_bad_line_names_its_fault(tmp_path, line, custom_id, words):
    good, bad = read_rows(write_rows(tmp_path / "in", [row("good"), line]))
    assert good.fault is None
    assert bad.custom_id == custom_id and words in bad.fault


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n\n", "has no requests"),
        (json.dumps(ROWS, indent=2).encode(), "No line of"),
        (gzip.compress(TEXT.encode(), mtime=0), "No line of"),
        (TEXT.encode("utf-16")[:-1], "Save it as UTF-8"),
    ],
    ids=["empty", "array", "gzip", "cut"],
)
def test_a_file_of_another_kind_is_refused(tmp_path, data, words):
    with pytest.raises(ConfigError, match=words):
        read(tmp_path, data)
