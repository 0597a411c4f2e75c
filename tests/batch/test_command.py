"""`tailrace batch` as a process, on this machine."""

import json
import signal

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.batches import answers, count_lines, read_results, row, run_batch, start_batch, write_rows
from tests.support.puppet import Strings
from tests.support.server import CHAT, COMPLETIONS, Server, save_talking_toy, wait_until

ROWS = [row(str(index), max_tokens=6) for index in range(40)]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return save_talking_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def undisturbed(toy, tmp_path_factory):
    """The input, and its answers. The queue is so short that rows must wait for room."""
    folder = tmp_path_factory.mktemp("batch")
    requests = write_rows(folder / "in", ROWS)
    run_batch(toy, requests, folder / "out", "--max_batch_size=8", "--max_queue_size=1")
    assert [name for name, _ in answers(folder / "out")] == [each["custom_id"] for each in ROWS]
    return requests, answers(folder / "out")


def test_answers_and_errors_are_the_servers(smol, tmp_path):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    rows = [
        row("chat", CHAT, messages=question, max_tokens=8, temperature=0, logprobs=True),
        row("sampled", temperature=1, seed=3, n=2, logprobs=2),
        row("too long", max_tokens=9000),
        row("unknown model", model="gpt-4o"),
        row("not an encoder", "/v1/embeddings", input="Hello"),
    ]
    requests = write_rows(tmp_path / "in", [*rows, "{oops"])
    launcher = ("-X", "importtime", "-m", "tailrace")
    log = run_batch(smol, requests, tmp_path / "out", launcher=launcher)
    assert "has all 6 rows; errors among them: 4" in log
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "tokenizers" in imported and not imported & {"ray", "torch", "transformers"}

    *results, unreadable = read_results(tmp_path / "out")
    assert (unreadable["custom_id"], unreadable["response"]) == (None, None)
    assert unreadable["error"]["message"].startswith("Line 6: JSON is malformed")
    assert "Paris" in ChatCompletion.model_validate(results[0]["response"]["body"]).choices[0].message.content
    assert len(Completion.model_validate(results[1]["response"]["body"]).choices) == 2
    with Server(smol) as server:
        for request, result in zip(rows, results, strict=True):
            reply = server.request("POST", request["url"], json.dumps(request["body"]))
            response, truth = result["response"], reply.json()
            assert (result["custom_id"], response["status_code"]) == (request["custom_id"], reply.status)
            if reply.status == 200:
                assert (response["body"]["choices"], result["error"]) == (truth["choices"], None)
            else:
                assert response["body"] == truth
                assert result["error"] == {key: truth["error"][key] for key in ("code", "message")}


@pytest.mark.parametrize(("end", "code"), [("kill", -signal.SIGKILL), ("interrupt", 130), ("crash", 1)])
def test_a_job_that_was_stopped_resumes(toy, undisturbed, tmp_path, end, code):
    requests, expected = undisturbed
    out, strings = tmp_path / "out", Strings(tmp_path / "strings")
    strings.pull("slow")
    puppet = ("-m", "tests.support.puppet", strings.folder)
    with start_batch(toy, requests, out, "--max_batch_size=1", launcher=puppet) as job:
        wait_until(lambda: count_lines(out) >= 2)
        if end == "crash":
            strings.pull("crash")
        else:
            job.send_signal(signal.SIGKILL if end == "kill" else signal.SIGINT)
        log = job.communicate()[1]
    assert job.returncode == code
    assert ("crashed by the test" in log) == (end == "crash")
    kept = out.read_bytes()
    assert count_lines(out) < len(ROWS)
    out.write_bytes(kept + kept[:70])  # A torn line.

    assert "Resuming" in run_batch(toy, requests, out)
    assert out.read_bytes().startswith(kept)
    assert answers(out) == expected


def test_a_model_that_does_not_load_leaves_the_file_free(tmp_path):
    requests = write_rows(tmp_path / "in", [row("a", COMPLETIONS), "{oops"])
    log = run_batch(tmp_path / "absent", requests, tmp_path / "out", "--log_level=error", code=1)
    assert len(log.splitlines()) == 1 and "absent" in log
    assert (tmp_path / "out").read_bytes() == b""


def test_replicas_need_ray(tmp_path):
    assert "needs --ray" in run_batch("m", tmp_path / "in", tmp_path / "out", "--num_replicas=2", code=1)


def test_a_file_for_another_model_is_refused_before_it_binds_the_results(toy, tmp_path):
    requests = write_rows(tmp_path / "in", [row("a", model="gpt-4o-mini")])
    assert "--served_model_name" in run_batch(toy, requests, tmp_path / "out", code=1)
    run_batch(toy, requests, tmp_path / "out", "--served_model_name=gpt-4o-mini")
    assert len(answers(tmp_path / "out")) == 1
