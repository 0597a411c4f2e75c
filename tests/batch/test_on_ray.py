"""`tailrace batch --ray` on two nodes."""

import os

import pytest

from tests.support.batches import answers, count_lines, row, run_batch, start_batch, write_rows
from tests.support.server import ROOT, save_talking_toy, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ENGINE = "BatchEngine"
PATIENCE = 300


def test_a_killed_engine_and_a_killed_job_lose_no_row(ray_cluster, smol, tmp_path):
    requests = write_rows(tmp_path / "in", [row(str(index), max_tokens=20) for index in range(300)])
    out, mocker = tmp_path / "out", "--backend=mocker"
    run_batch(smol, requests, tmp_path / "local", mocker, "--speedup_ratio=0")

    # A row takes a second, so the job is far from done when it is killed.
    slowly = ("--ray", mocker, "--max_batch_size=1", "--set=mocker_config.step_ms=50")
    with start_batch(smol, requests, out, *slowly) as job:
        try:
            wait_until(lambda: job.poll() is not None or count_lines(out), PATIENCE)
            assert job.poll() is None, job.stderr.read()
        finally:
            job.kill()
    wait_until(lambda: not any(ray_cluster.actors(ENGINE)), PATIENCE)
    kept, done = out.read_bytes(), count_lines(out)

    as_on_a_gpu = "--max_batch_size=4", "--num_replicas=1", "--set=engine_process=true"
    with start_batch(smol, requests, out, "--ray", mocker, *as_on_a_gpu) as job:
        try:
            wait_until(lambda: job.poll() is not None or count_lines(out) > done, PATIENCE)
            (engine,) = (
                child for node in ray_cluster.actors(ENGINE) for each in node for child in each.children()
            )
            engine.kill()
            assert count_lines(out) < 300
            log = job.communicate()[1]
        finally:
            job.kill()
    assert job.returncode == 0, log
    assert out.read_bytes().startswith(kept)
    assert answers(out) == answers(tmp_path / "local")


def test_a_native_model_gives_the_local_answers(ray_cluster, tmp_path):
    toy = os.path.relpath(save_talking_toy(tmp_path / "toy"), ROOT)
    rows = [row(str(index), temperature=1, seed=index, logprobs=2) for index in range(40)]
    requests = write_rows(tmp_path / "in", rows)
    run_batch(toy, requests, tmp_path / "local")
    assert "Engines on Ray: 2, each with 2 CPUs" in run_batch(toy, requests, tmp_path / "out", "--ray")
    assert answers(tmp_path / "out") == answers(tmp_path / "local")

    before = (tmp_path / "out").read_bytes()
    (tmp_path / "toy/chat_template.jinja").write_text("{{ 1 }}")
    write_rows(requests, [*rows, row("more")])
    assert "other config or tokenizer files" in run_batch(toy, requests, tmp_path / "out", "--ray", code=1)
    assert (tmp_path / "out").read_bytes() == before


def test_a_model_that_does_not_load_is_one_line(ray_cluster, tmp_path):
    requests = write_rows(tmp_path / "in", [row("a")])
    log = run_batch(tmp_path / "absent", requests, tmp_path / "out", "--ray", code=1)
    assert "absent" in log.splitlines()[-1] and "Traceback" not in log
    assert count_lines(tmp_path / "out") == 0
