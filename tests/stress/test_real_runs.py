"""Runs against servers of our own, and with the real aiperf and lm-eval."""

import json

import pytest

from tests.stress.faulty import faulty, results, stress
from tests.support.server import Server, save_talking_toy

ALL_PROTOCOLS = "--protocols=http,kserve,smg"


def test_a_model_stays_right_with_every_protocol_grammars_leavers_and_a_small_pool(tmp_path):
    mix = "--disconnect_rate=0.2", "--grammar_rate=0.2", "--output_mean=24", "--output_stdev=8"
    load = "--concurrency=4,32", "--num_requests=64", "--duration=2", "--max_memory_growth=100"
    serving = "--set=kv_cache_config.max_tokens=512", "--served_model_name=toy"
    toy = save_talking_toy(tmp_path / "toy")
    code, report = stress(tmp_path, toy, ALL_PROTOCOLS, *mix, *load, "--api_key=sesame", "--", *serving)
    assert (code, results(report, "failed")) == (0, {})
    assert results(report, "passed").keys() >= {"probes", "kv_blocks"}
    assert all(each["answered"] and each["disconnected"] for each in report["sweep"])


@pytest.mark.parametrize("protocol", ["http", "kserve", "smg"])
def test_a_full_server_refuses_and_goes_on(tmp_path, smol, protocol):
    serving = "--backend=mocker", "--max_batch_size=2", "--max_queue_size=2", "--set=mocker_config.step_ms=50"
    serving += ("--echo_model", "--set=mocker_config.startup_seconds=0.2")  # Echo is served first.
    load = "--concurrency=16", "--num_requests=16", "--no_probes", "--max_memory_growth=100"
    code, report = stress(tmp_path, smol, f"--protocols={protocol}", *load, "--", *serving)
    assert (code, results(report, "failed")) == (0, {})
    assert report["soak"]["refused"] and report["soak"]["answered"] >= 4


@pytest.mark.slow
def test_the_costliest_requests_together_stay_within_the_budget(tmp_path, smol):
    """The server is told that it has 1 GiB."""
    with Server(smol, "--backend=mocker", "--grpc_port=0", free_memory=2**30) as server:
        address = f"--url=http://127.0.0.1:{server.port}", f"--grpc_address={server.grpc_address}"
        code, report = stress(tmp_path, smol, *address, "--overload_duration=15", "--max_memory_growth=100")
        assert (code, results(report, "failed")) == (0, {})
        assert server.peak_memory < 2**30
    assert (
        report["overload"]["large gRPC messages"]["answered"] + report["overload"]["large bodies"]["refused"]
    )


@pytest.mark.slow
def test_aiperf_with_server_metrics_between_two_runs_of_lm_eval(tmp_path, smol, monkeypatch):
    for name in "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE":
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    row = {"text": "The capital of France is", "choices": ["a kind of cheese", "Paris"], "label": 1}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    task = {"task": "choose", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    task |= {
        "test_split": "test",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    (tmp_path / "choose.yaml").write_text(json.dumps(task))
    scoring = "--lm_eval_task=choose", f"--lm_eval_args=--include_path {tmp_path}"
    load = "--load=aiperf", "--concurrency=4", "--duration=3", "--max_memory_growth=100"
    code, report = stress(tmp_path, smol, *load, *scoring)
    assert (code, results(report, "failed")) == (0, {})
    assert results(report, "passed")["accuracy"] == "choose acc 1, then 1."
    assert report["sweep"][0]["answered"] == 4 and report["soak"]["first_token_ms"]["p99"] > 0


@pytest.mark.slow
def test_aiperf_sends_the_key(tmp_path, smol):
    load = "--load=aiperf", "--concurrency=2", "--duration=1"
    code, report = stress(tmp_path, smol, *load, "--api_key=01234", "--no_server_metrics")
    assert (code, results(report, "failed")) == (0, {})
    assert report["sweep"][0]["answered"] == 4


@pytest.mark.slow
def test_errors_fail_a_run_though_aiperf_exits_with_0(tmp_path, smol):
    with faulty("error") as server:
        flags = "--load=aiperf", f"--tokenizer={smol}", "--concurrency=2", "--num_requests=8", "--duration=1"
        code, report = stress(tmp_path, "m", server.url, *flags)
    assert (code, results(report, "failed").keys()) == (1, {"errors"})
    assert sum(report["sweep"][0]["errors"].values()) == 2
