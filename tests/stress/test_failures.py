"""Each kind of failure fails a run, by its own check and no other."""

import html.parser
import signal
import subprocess
import sys

import psutil
import pytest

from tailrace.bench.stress.checks import memory_growth
from tailrace.bench.stress.own_load import Figures, knee_of
from tailrace.bench.stress.tools import Score, losses
from tailrace.bench.stress.watch import Reading
from tailrace.cli import main
from tests.stress.faulty import faulty, results, stress
from tests.support.ranks import have_ended
from tests.support.server import wait_until


@pytest.mark.parametrize("fault", [None, "full"])
def test_a_sound_server_passes_even_if_it_is_full(tmp_path, caplog, fault):
    caplog.set_level("INFO", "tailrace")
    with faulty(fault) as server:
        code, report = stress(tmp_path, "m", server.url)
    assert (code, report["passed"], results(report, "failed")) == (0, True, {})
    assert results(report, "passed").keys() >= {"stages", "errors", "health", "probes", "kv_blocks"}
    assert [each["answered"] + each["refused"] for each in report["sweep"]] == [4, 4]
    assert (report["soak"]["refused"] > 0) == (fault == "full")
    assert report["soak"]["concurrency"] == report["knee"]
    assert {"Stage: sweep at 2", "Requests: 0 of 4", "Stage: soak"} <= set(caplog.messages)


def test_the_default_sweep_is_that_of_tensorrt_llm(monkeypatch):
    runs = []
    monkeypatch.setattr("tailrace.bench.stress.run.run_stress", runs.append)
    with pytest.raises(SystemExit):
        main(["stress", "m"])
    levels = [(each.concurrency, each.requests) for each in runs[0].sweep()]
    assert levels == [(8, 128), (16, 128), (32, 128), (64, 128), (128, 256), (256, 512)]


@pytest.mark.parametrize(
    ("fault", "flags", "failed"),
    [
        ("error", [], {"errors": "HTTP 500: <script>oops"}),
        ("cut stream", [], {"errors": "ended before its last event"}),
        ("short reply", [], {"errors": "number of tokens"}),
        ("hidden error", [], {"errors": "The server counted"}),
        ("health", [], {"health": "HTTP 503", "stages": "/health"}),
        (
            "silent health",
            ["--health_timeout=2", "--duration=100"],
            {"health": "No answer", "stages": "/health"},
        ),
        ("memory", [], {"memory": "The limit is 2%"}),
        ("leak", [], {"kv_blocks": "1 are held"}),
        ("probe", [], {"probes": "differed from its idle answer"}),
        ("json metrics", [], {"stages": "'start' failed. /metrics is not Prometheus text"}),
        ("hang", ["--stage_timeout=6"], {"stages": "'sweep at 3' failed. It was not done in 6 s"}),
        ("full at the start", [], {"stages": "'start' failed. A probe failed"}),
        ("stuck request", ["--stage_timeout=6"], {"stages": "'settle' failed"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_fails_its_check(tmp_path, capsys, fault, flags, failed):
    with faulty(fault) as server:
        code, report = stress(tmp_path, "m", server.url, *flags)
    found = results(report, "failed")
    assert (code, report["passed"], found.keys()) == (1, False, failed.keys())
    assert all(words in found[name] for name, words in failed.items()), found
    assert "Failed: " in capsys.readouterr().out


def test_what_is_turned_off_is_neither_asked_nor_called_passed(tmp_path):
    with faulty("json metrics") as server:
        code, report = stress(tmp_path, "m", server.url, "--no_server_metrics", "--no_probes")
    assert (code, server.scrapes) == (0, 0)
    assert results(report, "not checked").keys() == {"memory", "kv_blocks", "probes", "overload", "accuracy"}


def test_the_page_has_plots_and_no_markup_but_its_own(tmp_path):
    with faulty("error") as server:
        stress(tmp_path, '"><img src=x>', server.url, "--report_html", tmp_path / "page")
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page").read_text())
    assert tags.count("svg") == 5 and not {"script", "img", "link", "src", "href"} & set(tags)
    assert all(words in "".join(texts) for words in ('"><img src=x>', "<script>oops", "Failed: errors"))


def test_a_server_that_does_not_start_is_quoted(tmp_path):
    code, report = stress(tmp_path, "m", "--", "--max_batch_size=0")
    assert code == 1 and "max_batch_size" in results(report, "failed")["stages"]


@pytest.mark.parametrize("end", ["deadline", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_server_outlives_a_run(tmp_path, smol, end):
    command = [
        sys.executable,
        "-m",
        "tailrace",
        "stress",
        smol,
        f"--stage_timeout={6 if end == 'deadline' else 300}",
    ]
    command += ["--", "--backend=mocker", "--set=mocker_config.startup_seconds=600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        try:
            wait_until(lambda: len(psutil.Process(run.pid).children(recursive=True)) >= 2)
            children = psutil.Process(run.pid).children(recursive=True)
            if end != "deadline":
                run.send_signal(end)
            output = run.communicate(timeout=120)[0]
        finally:
            run.kill()
    assert run.returncode == {"deadline": 1, signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGKILL: -9}[end]
    assert ("'start'" in output) == (end != signal.SIGKILL)
    wait_until(lambda: have_ended(children))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--url=localhost:1 -- --threads=1", "no server is started"),
        ("--url=localhost:1/api/v3", "root"),
        ("--url=localhost:1 --protocols=smg", "needs --grpc_address"),
        ("--load=aiperf --disconnect_rate=0.2", "needs --load own"),
        ("--load=aiperf --aiperf=/absent", "no program"),
        ("--aiperf=x", "needs --load aiperf"),
        ("--lm_eval_args=x", "needs --lm_eval_task"),
        ("--image_rate=nan", "not from 0 to 1"),
        ("--concurrency=8,0", "--concurrency"),
        ("--report_html=/absent/page", "Cannot write"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, capsys, flags, words):
    code, report = stress(tmp_path, "m", *flags.split())
    assert code in (1, 2) and report is None
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rates", "knee"),
    [([100, 200, 400, 700, 750, 740], 3), ([10, 90, 91, 92, 93, 94, 95, 96], 3), ([5, 5], 0), ([9, 1], 0)],
)
def test_the_knee(rates, knee):
    fields = dict.fromkeys(Figures.__struct_fields__)
    sweep = [
        Figures(**fields | {"concurrency": n, "tokens_per_second": rate}) for n, rate in enumerate(rates)
    ]
    assert knee_of(sweep).concurrency == knee


def test_memory_counts_only_once_the_prefix_cache_is_full():
    def growth(full_at, leak):
        cached = [min(second, full_at) for second in range(100)]
        return memory_growth(
            [Reading(s, 1000 + 10 * each + leak * s, 3, each) for s, each in enumerate(cached)]
        )

    assert growth(full_at=40, leak=0) == 0
    assert growth(full_at=40, leak=1) > 0.02
    assert growth(full_at=80, leak=0) is None


def test_a_score_may_be_a_twentieth_worse():
    def lost(before, after, higher_is_better):
        return bool(losses({"x": Score(before, higher_is_better)}, {"x": Score(after, higher_is_better)}))

    assert [lost(0.8, each, True) for each in (0.9, 0.77, 0.75, float("nan"))] == [False, False, True, True]
    assert [lost(20, each, False) for each in (10, 20.9, 21.1)] == [False, False, True]
    assert losses({"x": Score(1, True)}, {})
