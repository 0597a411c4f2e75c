"""Batch files, and `tailrace batch` as a process."""

import json
import subprocess
import sys

from tests.support.server import ROOT


def row(custom_id, url="/v1/completions", **body):
    if url == "/v1/completions":
        body = {"prompt": f"Row {custom_id} says", "max_tokens": 4, "temperature": 0} | body
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def write_rows(path, rows):
    lines = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in rows)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def read_results(path):
    """In the order of the input's lines, whose numbers end the ids."""
    results = [json.loads(line) for line in path.read_bytes().splitlines()]
    return sorted(results, key=lambda result: int(result["id"].rpartition("_")[2]))


def answers(path):
    return [(each["custom_id"], each["response"]["body"]["choices"]) for each in read_results(path)]


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def start_batch(model, requests, results, *flags, launcher=("-m", "tailrace")):
    command = [sys.executable, *launcher, "batch", model, "-i", requests, "-o", results, *flags]
    return subprocess.Popen(list(map(str, command)), cwd=ROOT, stderr=subprocess.PIPE, text=True)


def run_batch(*arguments, code=0, **options):
    """Its log."""
    with start_batch(*arguments, **options) as process:
        try:
            log = process.communicate()[1]
        finally:
            process.kill()
    assert process.returncode == code, log
    return log
