"""Reading datasets, and `prepare-dataset`."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from tailrace.bench.datasets import csv_records, read_rows
from tailrace.bench.errors import DatasetError
from tailrace.text import Tokenizer

ROWS = """\
{"task_id": 5, "input_ids": [1, 2], "output_tokens": 3}
{"prompt": "Für\u2028dich", "input_ids": null, "output_tokens": 4.0, "category": "x"}
{"task_id": 7, "logits": [9], "prompt": "a", "output_tokens": 1}
"""
TABLE = 'id,text\n1,"Für, dich"\n2,"two\nlines"\n'
REAL = "real-dataset --dataset-name"


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "content",
    [
        ROWS,
        *(ROWS.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be")),
        *(ROWS.replace("\n", ending) for ending in ("\r\n", "\r", "\n \n\n", "\n\ufeff")),
        ROWS.rstrip(),
        json.dumps([json.loads(line) for line in ROWS.rstrip().split("\n")], indent=2),
    ],
    ids=range(10),
)
def test_rows_as_people_save_them(tmp_path, content):
    rows = read_rows(write(tmp_path / "d.jsonl", content))
    assert [(row.task_id, row.prompt, row.input_ids, row.output_tokens) for row in rows] == [
        (5, None, [1, 2], 3),
        (1, "Für\u2028dich", None, 4),
        (7, "a", [9], 1),
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "a", "output_tokens": 1', "not valid JSON"),
        ("[1, 2]", "JSON object"),
        ('{"prompt": "a"}', "no 'output_tokens'"),
        ('{"prompt": "a", "output_tokens": 0}', "'output_tokens' must be"),
        ('{"prompt": "", "input_ids": [], "output_tokens": 1}', "not empty"),
        ('{"prompt": ["a"], "output_tokens": 1}', "'prompt' must be a string"),
        ('{"prompt": "\\ud800", "output_tokens": 1}', "surrogate"),
        ('{"input_ids": [1, -1], "output_tokens": 1}', "-1, which is not a token id"),
        ('{"prompt": "a", "output_tokens": 1, "lora_request": {"lora_name": "a"}}', "lora_request"),
        ('{"prompt": ' + "[" * 100_000, "nested"),
    ],
    ids=range(10),
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, cause):
    with pytest.raises(DatasetError, match=rf"d\.jsonl, line 5: .*{cause}"):
        read_rows(write(tmp_path / "d.jsonl", f"{ROWS}\n{row}\n{ROWS}".replace("\n", "\r\n")))


@pytest.mark.parametrize(
    ("content", "cause"),
    [("\n", "no rows"), ("[" + ROWS, "inside its array"), ('{"prompt": "ü"}'.encode("cp1252"), "as UTF-8")],
)
def test_a_bad_file_names_the_cause(tmp_path, content, cause):
    with pytest.raises(DatasetError, match=cause):
        read_rows(write(tmp_path / "d.jsonl", content))


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.replace("\n", "\r\n").encode("utf-16"),
        'sep=;\nThe text of 2026\n\nid; text;\n1;Für, dich;\n;;\n2;"two\nlines";\n',
        'id\ttext\n1\tFür, dich\nid\ttext\n2\t"two\nlines"',
    ],
    ids=range(4),
)
def test_tables_as_people_save_them(tmp_path, content):
    records = csv_records(write(tmp_path / "d.csv", content), "text")
    assert [record.fields["text"] for record in records] == ["Für, dich", "two\nlines"]


@pytest.fixture
def prepare(bench, smol):
    """Gives the rows, or the error."""

    def prepare(words):
        outcome = bench(f"-m {smol} prepare-dataset --output new/d.jsonl {words}")
        return outcome.err if outcome.code else read_rows(Path("new/d.jsonl"))

    return prepare


def test_normal_lengths_follow_the_seed(prepare):
    words = (
        "token-norm-dist --num-requests 400 --input-mean 50 --input-stdev 10 --output-mean 1 --output-stdev 9"
    )
    rows = prepare(words)
    lengths = [len(row.input_ids) for row in rows]
    assert (statistics.fmean(lengths), statistics.stdev(lengths)) == pytest.approx((50, 10), abs=1.5)
    assert min(row.output_tokens for row in rows) == 1
    assert min(min(row.input_ids) for row in rows) > 16  # The special tokens.
    assert prepare(f"--random-seed 420 {words}") == rows != prepare(f"--random_seed 1 {words}")


def test_uniform_lengths_include_both_ends(prepare):
    rows = prepare(
        "token-unif-dist --num-requests 60 --input-min 2 --input-max 4 --output-min 7 --output-max 7"
    )
    assert {(len(row.input_ids), row.output_tokens) for row in rows} == {(2, 7), (3, 7), (4, 7)}
    assert [row.task_id for row in rows] == list(range(60))


def test_standard_output_may_be_appended_to(tmp_path, smol):
    source, path = write(tmp_path / "a.txt", "one"), write(tmp_path / "d.jsonl", ROWS)
    words = f"-m tailrace bench -m {smol} prepare-dataset --stdout {REAL} {source} --output-len-dist 9,0"
    with path.open("a") as file:
        subprocess.run([sys.executable, *words.split()], stdout=file, check=True)
    assert [row.output_tokens for row in read_rows(path)] == [3, 4, 1, 9]


def test_real_rows_join_the_prompt_and_take_the_answers_length(prepare, tmp_path, smol, caplog):
    write(tmp_path / "a.csv", "task,q,a\nAdd:,one and one,It is two\n,,x\nSay:," + "long " * 30 + ",x\n")
    keys = "--dataset-input-key q --dataset-prompt-key task --dataset-output-key a"
    (row,) = prepare(f"{REAL} a.csv {keys} --max-input-len 20")
    assert (row.prompt, row.output_tokens) == ("Add: one and one", 3)
    assert row.input_ids == Tokenizer.load(smol).encode(row.prompt)
    assert "1 with an empty input or output, and 1 over" in caplog.text


def test_a_text_file_has_a_prompt_on_each_line(prepare, tmp_path):
    write(tmp_path / "a.txt", "one\r\n\r\ntwo\r\nthree")
    rows = prepare(f"{REAL} a.txt --output-len-dist 9,0 --num-requests 2 --dataset-prompt Say")
    assert [(row.prompt, row.output_tokens) for row in rows] == [("Say one", 9), ("Say two", 9)]


def test_a_config_and_a_split_are_read_by_the_datasets_package(tmp_path, smol):
    """The package reads a folder as it does a hub repository. It takes its settings on import."""
    (folder := tmp_path / "set").mkdir()
    configs = []
    for config in "main", "other":
        files = [{"split": split, "path": f"{config}-{split}.jsonl"} for split in ("train", "test")]
        configs.append({"config_name": config, "data_files": files})
        for each in files:
            write(folder / each["path"], json.dumps({"text": f"{config} {each['split']}"}))
    write(folder / "README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    words = f"prepare-dataset --output d.jsonl {REAL} set --dataset-config-name other --dataset-split test"
    command = [sys.executable, "-m", "tailrace", "bench", "-m", smol, *words.split(), "--output-len-dist=9,0"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert [row.prompt for row in read_rows(tmp_path / "d.jsonl")] == ["other test"]


def test_a_hub_dataset_without_the_package_names_the_extra(prepare, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "pip install 'tailrace[datasets]'" in prepare(f"{REAL} some/set --output-len-dist 9,0")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}', "line 2: there is no field 'text'. The row has: 'txt'"),
        ("a.json", '[\n{"text": ["a"]}]', "line 2: 'text' must be text"),
        ("a.csv", TABLE + "3,a,b\n", "line 5: the row has 3 cells"),
        ("a.csv", TABLE + '3,"a\n4,b\n', "line 5: the row's quotes"),
        ("a.csv", "id,question\n", "no column 'text'"),
        ("a.xlsx", "PK", "must end in .json"),
    ],
)
def test_a_bad_source_names_the_cause_and_writes_nothing(prepare, tmp_path, name, content, cause):
    write(tmp_path / name, content)
    assert cause in prepare(f"{REAL} {name} --output-len-dist 9,0")
    assert not (tmp_path / "new/d.jsonl").exists()
