"""The programs that a run starts, with scripts in their place."""

import json
import shlex
import sys
from contextlib import suppress

import psutil
import pytest

from tailrace.bench.stress import deployment
from tailrace.bench.stress.deployment import find_tool, started
from tailrace.errors import ConfigError
from tests.stress.faulty import faulty, results, stress
from tests.support.ranks import have_ended
from tests.support.server import wait_until

ANSWERED = {"request_count": {"avg": 3}}
ERROR = {"error_summary": [{"error_details": {"code": 500, "message": "oops"}, "count": 1}]}
METRICS = {"metrics": {"a": 1}}


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def writer(path, flag, text):
    """Runs `text` in the folder that follows `flag`."""
    return script(path, f'all="$*"; while [ "$1" != {flag} ]; do shift; done; cd "$2"\n{text}')


def echo(value, name):
    return f"echo {shlex.quote(json.dumps(value))} > {name}\n"


def test_a_tool_is_sought_by_its_flag_then_on_the_path_then_where_make_puts_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(ConfigError, match="make clients"):
        find_tool("aiperf", None)
    for folder in "clients/bin", "path":
        program = script(tmp_path / folder / "aiperf", "")
        assert find_tool("aiperf", None) == str(program)
    assert find_tool("aiperf", str(script(tmp_path / "given", ""))) == str(tmp_path / "given")


@pytest.mark.parametrize(
    ("export", "metrics", "flags", "failed"),
    [
        (ANSWERED, METRICS, [], {}),
        (ANSWERED | ERROR, METRICS, [], {"errors": "aiperf: 500 oops"}),
        (ANSWERED, {}, [], {"stages": "aiperf got no server metrics"}),
        (ANSWERED, {}, ["--no_server_metrics"], {}),
        ([], METRICS, [], {"stages": "cannot be read"}),
        ({}, METRICS, [], {"stages": "No request was answered"}),
    ],
)
def test_aiperf_is_judged_by_its_exports(tmp_path, smol, export, metrics, flags, failed):
    text = echo(export, "profile_export_aiperf.json") + echo(metrics, "server_metrics_export.json")
    program = writer(tmp_path / "aiperf", "--artifact-dir", f'{text}echo "$all" > {tmp_path}/arguments')
    with faulty() as server:
        code, report = stress(tmp_path, smol, server.url, "--load=aiperf", f"--aiperf={program}", *flags)
    found = results(report, "failed")
    assert (code, found.keys()) == (int(bool(failed)), failed.keys())
    assert all(words in found[name] for name, words in failed.items()), found
    assert ("--no-server-metrics" in (tmp_path / "arguments").read_text()) == bool(flags)


def test_the_key_is_not_among_aiperfs_arguments(tmp_path, smol):
    text = echo(ANSWERED, "profile_export_aiperf.json") + f"env > {tmp_path}/environment\n"
    program = writer(tmp_path / "aiperf", "--artifact-dir", f'{text}echo "$all" > {tmp_path}/arguments')
    flags = "--load=aiperf", f"--aiperf={program}", "--no_server_metrics", "--api_key=s3cret"
    with faulty() as server:
        stress(tmp_path, smol, server.url, *flags)
    assert "s3cret" not in (tmp_path / "arguments").read_text()
    assert "s3cret" in (tmp_path / "environment").read_text()


def test_a_failed_stage_ends_aiperf_and_its_workers(tmp_path, smol):
    worker = tmp_path / "worker"
    text = f"sleep 600 & echo $! > {worker}; echo 'It broke.'; exit 3"
    with faulty() as server:
        flags = "--load=aiperf", f"--aiperf={script(tmp_path / 'aiperf', text)}"
        code, report = stress(tmp_path, smol, server.url, *flags)
    assert code == 1
    assert results(report, "failed") == {"stages": "'sweep at 2' failed. aiperf exited with 3: It broke."}
    with suppress(psutil.NoSuchProcess):
        workers = [psutil.Process(int(worker.read_text()))]
        wait_until(lambda: have_ended(workers))


def test_a_worse_score_fails_a_run(tmp_path, smol):
    def scores(value):
        found = {"results": {"t": {"acc,none": value}}, "higher_is_better": {"t": {"acc": True}}}
        return echo(found, "results.json")

    text = f'case "$2" in *before) {scores(0.8)};; *) {scores(0.7)};; esac'
    program = writer(tmp_path / "lm_eval", "--output_path", text)
    with faulty() as server:
        code, report = stress(tmp_path, smol, server.url, "--lm_eval_task=t", f"--lm_eval={program}")
    assert (code, results(report, "failed")) == (1, {"accuracy": "t acc went from 0.8 to 0.7."})


def test_a_server_that_does_not_stop_cleanly_fails_a_run(tmp_path, monkeypatch):
    with faulty() as server:
        log = f"Listening on http://127.0.0.1:{server.server_port}\nINFO Serving m"
        program = script(tmp_path / "serve", f"trap 'exit 3' TERM; echo '{log}'; sleep 600 & wait")
        monkeypatch.setattr(deployment, "started", lambda _, *rest: started([program], *rest))
        code, report = stress(tmp_path, "m")
    assert code == 1
    assert "'stop' failed. After SIGTERM the server exited with 3" in results(report, "failed")["stages"]
