"""The engine in a process of its own. The CPU backend shows all but the GPU."""

import enum
import logging
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tailrace import LLM, CheckpointError, ConfigError, EngineError, SamplingParams, UnavailableError
from tailrace.models import registry, routes
from tailrace.service import loading
from tests.engine.test_same_answer import bits, requests
from tests.support.server import COMPLETIONS, Server, finish, save_talking_toy, wait_until
from tests.support.toy import edit_config, save_toy

APART = ("--set", "engine_process=true")
ENDLESS = {"max_tokens": 8000, "ignore_eos": True, "n": 16, "temperature": 1}


@pytest.fixture(scope="module")
def talking_toy(tmp_path_factory):
    return save_talking_toy(tmp_path_factory.mktemp("toy"))


def engine_of(process):
    (child,) = wait_until(lambda: psutil.Process(process.pid).children())
    return child


def is_gone(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_answers_and_work_are_those_of_the_thread_and_shutdown_ends_it(tmp_path):
    folder, crowd = save_toy(tmp_path), requests(211, [257, 1, 31, 100], 40)
    options = {"skip_tokenizer_init": True, "speculative_config": None}  # Guesses follow the clock.
    with LLM(folder, **options) as llm:
        expected = (
            bits([llm.generate(crowd[0][0], crowd[1][0])]),
            llm._service.work(),
            bits(llm.generate(*crowd)),
        )
    with LLM(folder, **options, engine_process=True) as llm:
        actual = (
            bits([llm.generate(crowd[0][0], crowd[1][0])]),
            llm._service.work(),
            bits(llm.generate(*crowd)),
        )
        assert llm._service._engine.step_seconds == 0
        child = psutil.Process(llm._service._engine._executor.processes[0].pid)
    assert actual == expected
    assert not child.is_running()
    with pytest.raises(UnavailableError):
        llm._service.work()


def test_a_stop_string_gives_the_same_text_though_its_abort_comes_late(talking_toy):
    with LLM(talking_toy, engine_process=True) as llm:
        text = llm.generate("Hello", SamplingParams(max_tokens=12)).outputs[0].text
        (output,) = llm.generate("Hello", SamplingParams(max_tokens=8000, stop=text[20:26])).outputs
        assert (output.text, output.finish_reason) == (text[: text.index(text[20:26])], "stop")
        wait_until(lambda: llm._service.metrics.engine.blocks_in_use == 0)


def test_errors_and_warnings_of_the_load_reach_the_caller(tmp_path, caplog):
    folder = save_toy(tmp_path)
    with caplog.at_level(logging.WARNING):
        LLM(
            folder, skip_tokenizer_init=True, engine_process=True, kv_cache_config={"max_tokens": 64}
        ).shutdown()
    assert "max_seq_len is lowered" in caplog.text
    with pytest.raises(CheckpointError, match="lacks the tensor"):
        LLM(edit_config(folder, num_hidden_layers=3), skip_tokenizer_init=True, engine_process=True)


def test_an_error_keeps_its_class(tmp_path):
    with pytest.raises(ConfigError, match="context ends"):
        LLM(save_toy(tmp_path), skip_tokenizer_init=True, engine_process=True, max_seq_len=9000)


def test_the_callers_own_strings_and_numbers_arrive_as_plain_ones(tmp_path):
    names = enum.StrEnum("Names", {"MODEL": str(save_toy(tmp_path)), "TENANT": "a"})
    count = enum.IntEnum("Count", {"TWO": 2}).TWO
    with LLM(names.MODEL, skip_tokenizer_init=True, engine_process=True) as llm:
        llm.generate([5] * 40, SamplingParams(max_tokens=count), cache_salt=names.TENANT)
        assert llm.generate([5] * 40, SamplingParams(max_tokens=1), cache_salt="a").cached_tokens == 32


def test_it_does_not_outlive_a_parent_whose_fork_lives_on(tmp_path):
    script = """
import os, sys, tailrace
llm = tailrace.LLM(sys.argv[1], skip_tokenizer_init=True, engine_process=True)
print(llm._service._engine._executor.processes[0].pid, flush=True)
os.fork()
sys.stdin.read()
os._exit(0)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, save_toy(tmp_path)], **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        wait_until(lambda: len(psutil.Process(parent.pid).children()) == 2)
        parent.kill()
        wait_until(lambda: is_gone(child), timeout=20)


def test_a_gpu_engine_runs_apart_unless_its_route_is_the_callers(tmp_path, monkeypatch):
    def stop(kind):
        def load(*_):
            raise EngineError(kind)

        return load

    monkeypatch.setattr(loading.EngineProcess, "__init__", stop("process"))
    monkeypatch.setattr(loading, "load_backend", stop("thread"))
    monkeypatch.setattr(registry, "_routes", dict(registry._routes))
    with pytest.raises(EngineError, match="process"):
        LLM(save_toy(tmp_path), skip_tokenizer_init=True, device="cuda")
    routes("Mine")(lambda *_: int)
    with pytest.raises(EngineError, match="thread"):
        LLM(edit_config(tmp_path, architectures=["Mine"]), skip_tokenizer_init=True, device="cuda")
    with pytest.raises(ConfigError, match="route that you have registered"):
        LLM(tmp_path, skip_tokenizer_init=True, engine_process=True)


def test_its_death_fails_open_requests_and_the_server(talking_toy):
    with Server(talking_toy, *APART) as server:
        connection = server.begin_post(COMPLETIONS, **ENDLESS)
        server.wait_for_metrics(requests_running=16)
        engine_of(server.process).kill()
        assert finish(connection).error(500)
        assert server.process.wait(30) == 1
        assert "ended by SIGKILL" in server.log


@pytest.mark.parametrize("is_loading", [True, False])
def test_it_does_not_outlive_a_killed_server(talking_toy, is_loading):
    with Server(talking_toy, *APART, ready=not is_loading) as server:
        child = engine_of(server.process)
    wait_until(lambda: is_gone(child), timeout=20)


def test_a_signal_to_both_still_lets_requests_finish(talking_toy):
    with Server(talking_toy, *APART, "--shutdown_grace", 100) as server:
        connection, child = (
            server.begin_post(COMPLETIONS, max_tokens=1000, ignore_eos=True),
            engine_of(server.process),
        )
        wait_until(lambda: server.metric("steps_total"))
        child.terminate()
        server.process.terminate()
        assert finish(connection).json()["usage"]["completion_tokens"] == 1000
        assert server.process.wait(30) == 0
        assert is_gone(child)
        assert "ERROR" not in server.log


def test_a_stopped_engine_is_unhealthy_only_while_it_owes_work(talking_toy):
    with Server(talking_toy, *APART, "--stall_timeout", 1) as server:
        child = engine_of(server.process)
        os.kill(child.pid, signal.SIGSTOP)
        try:
            assert server.get("/health").status == 200
            assert "stalled" in server.post(COMPLETIONS).error(503)["message"]
            assert server.get("/health").status == 503
        finally:
            os.kill(child.pid, signal.SIGCONT)
        wait_until(lambda: server.get("/health").status == 200)
        assert server.post(COMPLETIONS).status == 200
