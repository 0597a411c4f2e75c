"""`--url`, against our server and a mock."""

import json
import signal
import socket
import subprocess
import sys

import pytest

from tailrace.bench.options import Server as ServerOptions
from tailrace.bench.targets.server import EventStream, route_url
from tests.bench.mock_server import EVENTS, JSON, events, proper_answer
from tests.support.server import Server, wait_until

ROWS = [{"input_ids": [100 + n] * 70, "output_tokens": 3 + n} for n in range(4)]
RUN = "--dataset d.jsonl --report_json r.json --url"


def test_our_server(bench, toy, dataset, saved, monkeypatch):
    with Server(toy, "--threads", 1, "--api_key", "secret") as server:
        target = f"{RUN} 127.0.0.1:{server.port}"
        dataset(ROWS)
        assert "Every warm-up request failed. HTTP 401" in bench(f"-m {toy} throughput {target}").err
        monkeypatch.setenv("TAILRACE_BENCH_API_KEY", "secret")
        for command, cached in ("latency --request_rate 500", 0), ("throughput --concurrency 2", 4 * 64):
            assert bench(f"-m {toy} {command} {target}").code == 0
            counts = saved("r.json")["request_info"]
            assert [counts[f"total_{name}_tokens"] for name in ("input", "output", "cached")] == [
                280,
                18,
                cached,
            ]
        assert bench(f"-m {toy} latency {target} --endpoint chat").code == 0
        report = saved("r.json")
        assert report["request_info"]["total_output_tokens"] == 18 and "secret" not in json.dumps(report)


def test_what_is_sent_and_what_is_counted(bench, mock, dataset, saved, tmp_path):
    dataset(
        [{"input_ids": [5, 6], "prompt": "unused", "output_tokens": 9}, {"prompt": "Hi", "output_tokens": 3}]
    )
    (tmp_path / "s.yaml").write_text("top_p: 0.5")
    flags = "--api_key k --warmup 0 --sampler_options s.yaml --output_json o.json --extra_body"
    outcome = bench(f"-m m latency {RUN} {mock.url} {flags}", '{"ignore_eos": null, "user": "u"}')
    shared = {"model": "m", "temperature": 0, "top_p": 0.5, "user": "u", "stream": True}
    shared["stream_options"] = {"include_usage": True}
    assert mock.received == [
        ("/v1/completions", "Bearer k", shared | {"prompt": [5, 6], "max_tokens": 9}),
        ("/v1/completions", "Bearer k", shared | {"prompt": "Hi", "max_tokens": 3}),
    ]
    counts = saved("r.json")["request_info"]
    assert (counts["total_input_tokens"], counts["total_output_tokens"], counts["num_short_requests"]) == (
        14,
        6,
        1,
    )
    assert saved("o.json") == {"0": "abc", "1": "abc"}
    assert "reports no cached tokens" in outcome.out


@pytest.mark.parametrize("flags", ["", "--send_text"])
def test_warm_up_prompts_start_as_no_measured_one_does(bench, mock, dataset, flags):
    dataset({"input_ids": [n] * 9, "prompt": f"{n} is a number", "output_tokens": 1} for n in (0, 1, 3))
    assert bench(f"-m m latency {RUN} {mock.url} --warmup 4 {flags}").code == 0
    prompts = [each.body["prompt"] for each in mock.received]
    assert len(prompts) == 7 and isinstance(prompts[0], str) == bool(flags)
    assert {prompt[0] for prompt in prompts[:4]}.isdisjoint(prompt[0] for prompt in prompts[4:])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((429, JSON, '{"error": {"message": "[bold]full\\u001b[2J"}}'), "HTTP 429: [bold]full\\x1b[2J"),
        ((502, "text/html", "<h1>Bad\ngateway</h1>"), "HTTP 502: <h1>Bad gateway</h1>"),
        ((307, JSON, ""), "HTTP 307: Temporary Redirect"),
        ((200, JSON, "{}"), "A stream was asked for"),
        ((200, EVENTS, events({"choices": [{"text": "a"}]})), "ended before its last event"),
        ((200, EVENTS, events({"choices": [{"text": "a", "finish_reason": "length"}]})), "no 'usage'"),
        ((200, EVENTS, events({"error": {"message": "died"}})), "The server reported: died"),
        ((200, EVENTS, "data: nonsense\n\n"), "not in OpenAI's format"),
    ],
    ids=range(8),
)
def test_failures_are_counted_and_shown(bench, mock, dataset, saved, answer, cause):
    dataset(ROWS)
    mock.answer = lambda body: answer if body["max_tokens"] > 3 else proper_answer(body)
    outcome = bench(f"-m m throughput --streaming {RUN} {mock.url} --warmup 0")
    assert outcome.code == 1 and "1 succeeded, 3 failed" in outcome.out and cause in outcome.out
    assert list(saved("r.json")["errors"].values()) == [3] and len(mock.received) == 4


def test_a_row_that_the_server_refuses_is_named_and_fails_alone(bench, mock, dataset, caplog):
    dataset({"input_ids": [first, 7], "output_tokens": 3} for first in (5, 999_999, 6))
    refusal = 400, JSON, '{"error": {"message": "not a token id"}}'
    mock.answer = lambda body: refusal if max(body["prompt"]) > 100 else proper_answer(body)
    outcome = bench(f"-m m latency {RUN} {mock.url}")
    assert outcome.code == 1 and "2 succeeded, 1 failed" in outcome.out
    assert "d.jsonl, line 2: HTTP 400: not a token id" in caplog.text


def test_a_missing_tokenizer_says_why_it_is_needed(bench, mock, dataset):
    dataset(ROWS)
    outcome = bench(f"-m ./served latency {RUN} {mock.url} --endpoint chat")
    assert outcome.code == 1 and "no 'prompt'" in outcome.err and "--model_path" in outcome.err


@pytest.mark.parametrize(
    "body", ['{"top_p": NaN}', '{"top_p": 1e999}', r'{"user": "\ud800"}', '{"a": "\udcff"}']
)
def test_an_extra_body_that_cannot_be_sent_is_refused(bench, mock, dataset, body):
    dataset(ROWS)
    outcome = bench(f"-m m latency {RUN} {mock.url} --extra_body", body)
    assert outcome.code == 2 and "--extra_body is not JSON" in outcome.err and not mock.received


def test_a_name_that_is_not_utf8_is_refused(bench, mock, dataset):
    dataset(ROWS)
    outcome = bench(f"-m caf\udce9 latency {RUN} {mock.url}")
    assert outcome.code == 1 and "--model" in outcome.err and not mock.received


def test_a_server_that_is_silent_or_absent(bench, mock, dataset):
    dataset(ROWS)
    mock.answer = lambda body: None
    outcome = bench(f"-m m throughput {RUN} {mock.url} --warmup 0 --request_timeout 0.05")
    assert outcome.code == 1 and "0 succeeded, 4 failed" in outcome.out and "--request_timeout" in outcome.out
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        outcome = bench(f"-m m latency {RUN} 127.0.0.1:{unlistening.getsockname()[1]}")
    assert outcome.code == 1 and "Cannot connect to host 127.0.0.1" in outcome.err


def test_ctrl_c_reports_what_ended_and_no_engine_was_loaded(mock, dataset, saved, tmp_path):
    dataset(ROWS)
    mock.answer = lambda body: proper_answer(body) if body["max_tokens"] < 5 else None
    words = f"-X importtime -m tailrace bench -m m latency --warmup 0 --report_json r.json --url {mock.url}"
    with (
        (tmp_path / "d.jsonl").open() as rows,
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, *words.split()],
            cwd=tmp_path,
            stdin=rows,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            wait_until(lambda: len(mock.received) == 3)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    text = (tmp_path / "log").read_text()
    assert "2 succeeded, 0 failed; interrupted" in text and saved("r.json")["load"]["interrupted"]
    unwanted = ("Traceback", "Unclosed", "tailrace.backends", "tailrace.engine", "tailrace.ops", "tokenizers")
    assert [word for word in unwanted if word in text] == []


def test_events_may_be_cut_anywhere():
    deltas = {"role": "assistant", "content": ""}, {"content": "é"}, {"content": "b"}, {}
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
    text = events(*({"choices": [{"delta": delta}]} for delta in deltas), {"usage": usage})
    text = f": ping\n\n{text}data:[DONE]\n\n".replace("\n", "\r\n").replace("\\u00e9", "é")
    stream = EventStream()
    for position, byte in enumerate(text.encode()):
        stream.feed(bytes([byte]), position)
    reply = stream.reply()
    assert (reply.text, len(reply.arrivals), reply.output_tokens, reply.cached_tokens) == ("éb", 2, 2, 4)


@pytest.mark.parametrize(
    ("url", "endpoint", "route"),
    [
        ("localhost:1", "completions", "http://localhost:1/v1/completions"),
        ("https://localhost/v1/", "chat", "https://localhost/v1/chat/completions"),
        ("http://[::1]:1/api/v3?a=b", "completions", "http://[::1]:1/api/v3/completions?a=b"),
        ("http://localhost/chat/completions", "chat", "http://localhost/chat/completions"),
    ],
)
def test_urls(url, endpoint, route):
    assert route_url(ServerOptions(url=url, model="m", endpoint=endpoint)) == route
