"""What a job makes of a results file that is already there."""

import codecs
import os
import re

import pytest

from tailrace.batch.options import BatchArgs
from tailrace.batch.results import Reply, open_results
from tailrace.batch.rows import read_rows
from tailrace.errors import ConfigError
from tests.support.batches import read_results, row, write_rows


@pytest.fixture
def requests(tmp_path):
    return write_rows(tmp_path / "in", [row("a"), row("ü"), row("c")])


def opened(requests, path, **options):
    spec = BatchArgs.parse({"model": "org/model"} | options).spec()
    return open_results(path, requests, read_rows(requests), spec)


def finish(requests, path, **options):
    """The rows that were still open."""
    with opened(requests, path, **options) as results:
        rows = list(results.open_rows.values())
        for each in rows:
            results.add_reply(Reply(each.key, 200, b"{}"))
    return [each.custom_id for each in rows]


def test_a_file_cut_at_any_byte_ends_up_whole(requests, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    out = tmp_path / "out"
    finish(requests, out)
    whole = out.read_bytes()
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size] + b"\0" * (size % 3))
        assert finish(requests, out) == ["a", "ü", "c"][whole[:size].count(b"\n") :]
        assert out.read_bytes() == whole


def test_added_rows_and_deleted_results_are_run(requests, tmp_path):
    out = tmp_path / "out"
    finish(requests, out)
    kept = out.read_bytes().partition(b"\n")[2]
    out.write_bytes(codecs.BOM_UTF8 + kept.replace(b"\n", b"\r\n"))  # As Notepad saves it.
    write_rows(requests, [row("a", prompt="mended"), row("ü"), row("c"), row("d")])
    assert finish(requests, out, threads=3, max_batch_size=2) == ["a", "d"]
    assert [each["custom_id"] for each in read_results(out)] == ["a", "ü", "c", "d"]


@pytest.mark.parametrize("options", [{"model": "org/other"}, {"quantization": "q4_0"}, {"backend": "mocker"}])
def test_another_models_results_are_left_alone(requests, tmp_path, options):
    out = tmp_path / "out"
    finish(requests, out)
    for before in out.read_bytes(), out.read_bytes().splitlines()[0]:
        out.write_bytes(before)
        with pytest.raises(ConfigError, match="line 1 is from another model"):
            finish(requests, out, **options)
        assert out.read_bytes() == before


def test_engines_with_different_files_cannot_share_a_job(requests, tmp_path):
    with opened(requests, tmp_path / "out") as results:
        results.use_files("a" * 32)
        with pytest.raises(ConfigError, match="one has other weights"):
            results.use_files("b" + "a" * 31)


def test_another_inputs_results_are_left_alone(requests, tmp_path):
    out = tmp_path / "out"
    finish(requests, out)
    out.write_bytes(before := out.read_bytes()[:-5])
    write_rows(requests, [row("a"), row("ü", prompt="changed")])
    with pytest.raises(ConfigError, match="line 2 answers a row that the input does not have"):
        finish(requests, out)
    assert out.read_bytes() == before


@pytest.mark.parametrize("before", [b"my notes", b"my notes\n", b'{"id":"x","error":null}', b"\xff\xfe\n"])
def test_any_other_file_is_left_alone(requests, tmp_path, before):
    (out := tmp_path / "out").write_bytes(before)
    with pytest.raises(ConfigError, match="not a result"):
        finish(requests, out)
    assert out.read_bytes() == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_is_never_the_output(requests, tmp_path, link):
    link(requests, tmp_path / "out")
    with pytest.raises(ConfigError, match="same file"):
        finish(requests, tmp_path / "out")


def test_two_jobs_cannot_share_a_file(requests, tmp_path):
    with opened(requests, tmp_path / "out"), pytest.raises(ConfigError, match="Another job"):
        finish(requests, tmp_path / "out")


@pytest.mark.parametrize(("name", "words"), [(".", "plain file"), ("absent/out", "No such file")])
def test_a_place_that_cannot_be_written(requests, tmp_path, name, words):
    with pytest.raises(ConfigError, match=words):
        finish(requests, tmp_path / name)


def test_results_that_hashed_an_alias_as_it_was_spelt_resume(requests, tmp_path):
    """Before aliases were resolved at parse time, these options had the key below."""
    options, old_key = {"backend": "pytorch", "tool_parser": "openai"}, b"d0aa153bb206"
    finish(requests, out := tmp_path / "out", **options)
    first = out.read_bytes().splitlines(keepends=True)[0]
    out.write_bytes(re.sub(rb"(?<=batch_req_)[0-9a-f]{12}", old_key, first))
    assert finish(requests, out, **options) == ["ü", "c"]
    assert finish(requests, out, backend="native", tool_parser="harmony") == []
