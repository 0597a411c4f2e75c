"""One server with several models, and models that come and go."""

import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.models import EMBEDDER, SMOL
from tests.support.server import COMPLETIONS, ROOT, Server, finish, wait_until


def manage(server, name, verb, **options):
    body = {"parameters": {"config": json.dumps(options)}} if options else {}
    return server.begin("POST", f"/v2/repository/models/{name}/{verb}", json.dumps(body))


def names(server):
    return [card["id"] for card in server.get("/v1/models").json()["data"]]


def test_a_list_in_the_yaml(talking_toy, toy_server, tmp_path):
    (tmp_path / "models.yaml").write_text(
        f"""
        max_seq_len: 200
        kv_cache_config: {{max_tokens: 640}}
        models:
          - {EMBEDDER}
          - model: {talking_toy}
            served_model_name: 007
            modeling_v2: require
            max_seq_len: 300
            kv_cache_config: {{enable_block_reuse: no}}
        """
    )
    with Server(None, "--config", tmp_path / "models.yaml", "--echo_model", ready=False) as server:
        wait_until(lambda: server.get("/health").status == 200)
        cards = server.get("/v1/models").json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [
            (EMBEDDER, 200),
            ("007", 300),
            ("echo", None),
        ]
        reply = server.reply(COMPLETIONS, model="007")
        assert (reply["model"], reply["choices"]) == ("007", toy_server.reply(COMPLETIONS)["choices"])
        assert len(server.client(False).embeddings.create(model=EMBEDDER, input="a").data[0].embedding) == 384
        assert "'007'" in server.post(COMPLETIONS).error(400)["message"]
        assert "only tensors" in server.post(COMPLETIONS, model="echo").error(400)["message"]
        assert server.metric("kv_cache_blocks", model_name="007") == 20
        assert [server.metric("generation_tokens_total", model_name=name) for name in ("007", EMBEDDER)] == [
            16,
            0,
        ]
        assert (
            finish(manage(server, SMOL, "load")).status
            == finish(manage(server, "007", "unload")).status
            == 403
        )


def test_it_is_ready_only_when_all_are_and_one_death_ends_all(talking_toy, strings):
    strings.pull("hold_load")
    with Server(talking_toy, SMOL, "--echo_model", strings=strings, ready=False) as server:
        assert (server.get("/health").status, server.get("/v2/health/live").status) == (503, 200)
        strings.release("hold_load")
        wait_until(lambda: server.get("/health").status == 200)
        # The two have one vocabulary, and neither may use the other's blocks.
        usages = (
            server.reply(COMPLETIONS, model=name, prompt=[30] * 33, max_tokens=1)["usage"]
            for name in (SMOL, talking_toy.name, talking_toy.name)
        )
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 32]
        strings.pull("crash")
        assert server.post(COMPLETIONS, model=SMOL).error(500)
        assert server.process.wait(30) == 1


def test_a_later_model_that_cannot_load_ends_the_server(talking_toy):
    with Server(talking_toy, EMBEDDER, "--max_seq_len", 600, ready=False) as server:
        assert server.process.wait(60) == 1
        assert "context ends at 512" in server.log and "Traceback" not in server.log


def test_loading_and_unloading(talking_toy, strings):
    with Server(None, "--allow_model_management", strings=strings, ready=False) as server:
        assert "No model" in server.get("/health").error(503)["message"]
        assert server.post(COMPLETIONS).status == 503
        assert finish(manage(server, "toy", "load", model=str(talking_toy))).status == 200
        before = psutil.Process(server.process.pid).memory_info().rss

        with strings.pulled("hold_load"):
            loads = [manage(server, SMOL, "load") for _ in range(2)]
            wait_until(lambda: names(server) == ["toy", SMOL])
            assert server.get("/health").status == server.post(COMPLETIONS, model="toy").status == 200
            assert "loading" in server.post(COMPLETIONS, model=SMOL).error(503)["message"]
        assert [finish(each).status for each in loads] == [200, 200]
        loaded = psutil.Process(server.process.pid).memory_info().rss

        with strings.pulled("hold"):
            running = server.begin_post(COMPLETIONS, model=SMOL, ignore_eos=True)
            wait_until(lambda: server.metric("requests_waiting", model_name=SMOL) == 1)
            unload = manage(server, SMOL, "unload")
            wait_until(lambda: server.metric("ready", model_name=SMOL) == 0)
            assert "unloading" in server.post(COMPLETIONS, model=SMOL).error(503)["message"]
        assert finish(running).json()["usage"]["completion_tokens"] == 16
        assert finish(unload).status == 200
        assert server.post(COMPLETIONS, model=SMOL).error(404)
        unloaded = psutil.Process(server.process.pid).memory_info().rss
        assert loaded - max(before, unloaded) > 200e6  # 135M weights of 12 bits or more

        for name, options, status, message in [
            ("bad", {"model": "/no/such/folder"}, 400, "no folder"),
            ("bad", {"model": str(talking_toy), "max_batch_sise": 1}, 400, "max_batch_size"),
            ("bad", {"model": str(talking_toy), "trust_remote_code": True}, 403, "trust_remote_code"),
            ("toy", {"model": SMOL}, 400, "unload it first"),
        ]:
            response = finish(manage(server, name, "load", **options))
            assert response.status == status and message in response.json()["error"]
        assert [finish(manage(server, "toy", verb)).status for verb in ("unload", "unload", "load")] == [
            200
        ] * 3
        assert names(server) == ["toy"] and server.post(COMPLETIONS).status == 200
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0 and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a", "a"], "Two models are called 'a'"),
        (["a", "--served_model_name", "echo", "--echo_model"], "Two models are called 'echo'"),
        (["--echo_model", "--served_model_name", "a"], "there is none"),
        (["--set", "models=[{dtype: float32}]"], "needs the key 'model'"),
        (["--set", "models=[{model: a, port: 1}]"], "Unknown option 'port'"),
        (["a", "--grpc", "--grpc_port", "0"], "gRPC alone"),
        (["a", "--ssl_keyfile", "key"], "need ssl_certfile"),
        (["a", "--ssl_certfile", "absent"], "no file absent"),
        (["a", "--ssl_certfile", "LICENSE"], "PEM certificate"),
        (["a", "--grpc_port", "TAKEN"], "already in use. See --host and --grpc_port"),
    ],
)
def test_bad_options_are_one_line(flags, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [str(taken.getsockname()[1]) if flag == "TAKEN" else flag for flag in flags]
        command = [sys.executable, "-m", "tailrace", "serve", "--port", "0", *flags]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and message in line
