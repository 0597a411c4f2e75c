import http.client
import os
import select
import signal
import subprocess
import sys
import time

import openai
import psutil
import pytest

from tests.support.server import CHAT, COMPLETIONS, Server, finish, wait_until

LONG = {"max_tokens": 500, "ignore_eos": True}
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def begin_streamed_and_not(server, slowness=1, **fields):
    server.strings.pull("slow", slowness)
    connections = [server.begin_post(COMPLETIONS, stream=stream, **fields) for stream in (True, False)]
    server.wait_for_metrics(requests_running=2)
    return connections


def test_answers_503_while_loading(talking_toy, strings):
    strings.pull("hold_load")
    with Server(talking_toy, strings=strings, ready=False) as server:
        assert "loading" in server.get("/health").error(503)["message"]
        assert server.post(CHAT, stream=True).error(503)["type"] == "server_error"
        assert (server.get("/version").status, server.metric("ready")) == (200, 0)
        strings.release("hold_load")
        wait_until(lambda: server.get("/health").status == 200)
        assert server.post(CHAT).status == 200
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_listens_on_loopback_only(toy_server):
    connections = psutil.Process(toy_server.process.pid).net_connections()
    addresses = {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1"}


def test_sigterm_while_loading_exits_cleanly(talking_toy, strings):
    strings.pull("hold_load")
    with Server(talking_toy, strings=strings, ready=False) as server:
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(talking_toy, strings):
    with Server(talking_toy, "--shutdown_grace", 100, strings=strings) as server:
        streamed, whole = begin_streamed_and_not(server, slowness=10, **LONG)
        with strings.pulled("hold"):
            server.process.terminate()
            wait_until(lambda: server.get("/health").status == 503)
            assert "shutting down" in server.post(COMPLETIONS).error(503)["message"]
            strings.release("slow")
        assert finish(streamed).events()[-1]["choices"][0]["finish_reason"] == "length"
        assert finish(whole).json()["usage"]["completion_tokens"] == 500
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("is_hung", [False, True])
def test_requests_beyond_the_grace_get_errors(talking_toy, strings, is_hung):
    with Server(talking_toy, "--shutdown_grace", 0.2, strings=strings) as server, server.connect() as mute:
        mute.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        streamed, whole = begin_streamed_and_not(server, **ENDLESS)
        strings.pull("hold", is_hung)
        server.process.terminate()
        assert finish(streamed).events()[-1]["error"]["code"] == "unavailable"
        assert finish(whole).error(503)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_a_second_signal_ends_at_once(talking_toy, strings):
    with Server(talking_toy, "--shutdown_grace", 1000, strings=strings) as server:
        connections = begin_streamed_and_not(server, **ENDLESS)
        server.process.terminate()
        server.wait_for_log("Shutting down")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 128 + signal.SIGINT
        for connection in connections:
            connection.close()


def test_a_dead_engine_fails_open_requests_and_the_process(talking_toy, strings):
    with Server(talking_toy, strings=strings) as server:
        streamed, whole = begin_streamed_and_not(server, **ENDLESS)
        messages = [{"role": "user", "content": "a"}]
        chunks = server.client().chat.completions.create(model=server.model, messages=messages, stream=True)
        strings.pull("crash")
        assert finish(streamed).events()[-1]["error"]["type"] == "server_error"
        assert finish(whole).error(500)
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(chunks)
        assert server.process.wait(30) == 1
        assert "crashed by the test" in server.log


def test_a_stalled_engine_is_unhealthy_until_it_moves(talking_toy, strings):
    with Server(talking_toy, "--stall_timeout", 1, strings=strings) as server:
        streamed, whole = begin_streamed_and_not(server, **ENDLESS)
        # Busy for longer than the timeout, but never within one step.
        while server.metric("steps_total") < 120:
            assert server.get("/health").status == 200
        with strings.pulled("hold"):
            assert "stalled" in finish(whole).error(503)["message"]
            assert "stalled" in finish(streamed).events()[-1]["error"]["message"]
            assert server.get("/health").status == 503
            assert server.post(COMPLETIONS).status == 503
        server.wait_until_idle()
        time.sleep(1.1)  # No step for longer than the timeout, but none is owed.
        assert server.get("/health").status == server.post(COMPLETIONS).status == 200


@pytest.mark.parametrize("is_loading", [True, False])
def test_sigkill_leaves_nothing_behind_and_the_port_is_free(talking_toy, strings, is_loading):
    strings.pull("hold_load", is_loading)
    with Server(talking_toy, strings=strings, ready=not is_loading) as first:
        connection = first.begin_post(COMPLETIONS, stream=True, **ENDLESS)
        connection.getresponse()
        assert psutil.Process(first.process.pid).children(recursive=True) == []
    with Server(talking_toy, port=first.port) as second:
        assert second.post(COMPLETIONS).status == 200
    connection.close()


def test_threads_follow_the_affinity(talking_toy):
    with Server(talking_toy, prefix=["taskset", "-c", min(os.sched_getaffinity(0))]) as server:
        threads, reason = server.wait_for_log(r"Serving .*\b(\d+) threads? \((.*?)\)").groups()
        assert threads == "1" and "affinity" in reason


def test_sigterm_waits_for_a_big_reply_to_be_read(talking_toy):
    with Server(talking_toy, "--shutdown_grace", 100) as server:
        connection = server.begin_post(CHAT, n=100, max_tokens=100, logprobs=True, top_logprobs=20)
        assert select.select([connection.sock], [], [], 60)[0]
        server.process.terminate()
        time.sleep(2)
        assert len(finish(connection).json()["choices"]) == 100
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    "redirection", [">/dev/full 2>&1", "<&- >&- 2>&-", "2>&1"], ids=["full", "closed", "unread"]
)
@pytest.mark.parametrize("flags", [(), ("--set=engine_process=true",)], ids=["thread", "process"])
def test_a_log_that_cannot_be_written_harms_nothing(smol, redirection, flags):
    def port():
        assert process.poll() is None
        return next((each.laddr.port for each in process.net_connections() if each.status == "LISTEN"), None)

    def status():
        connection = http.client.HTTPConnection("127.0.0.1", wait_until(port), timeout=60)
        connection.request("POST", COMPLETIONS, '{"prompt": "Hello"}')
        return finish(connection).status

    command = [
        sys.executable,
        "-m",
        "tailrace",
        "serve",
        smol,
        "--backend=mocker",
        "--host=127.0.0.1",
        "--port=0",
    ]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    with psutil.Popen([*shell, *command, *flags], stdout=subprocess.PIPE, env=buffered) as process:
        process.stdout.close()
        try:
            wait_until(lambda: status() == 200)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            if process.poll() is None:
                process.kill()
