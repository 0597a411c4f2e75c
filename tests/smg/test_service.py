"""The calls beside Generate, and what all of them do as the server starts, fails and stops."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import grpc
import pytest
import tokenizers
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import trtllm_service_pb2 as proto
from smg_grpc_proto.generated.trtllm_service_pb2_grpc import TrtllmServiceStub

import tailrace
from tailrace.checkpoint import resolve_tokenizer
from tailrace.text import Tokenizer
from tests.gguf.tokenizer_cases import TEXTS
from tests.smg.clients import ENDLESS, KV_EVENTS, bundle_of, completes, failure, free_ports, request, stub_of
from tests.support.models import EMBEDDER, SMOL
from tests.support.puppet import Strings
from tests.support.server import ROOT, Server, wait_until

GGUF = ROOT / "tests/gguf/files/llama3.gguf"
KEY = [("authorization", "Bearer secret")]
TEMPLATE = "{{ messages[0].content }}!"
PROGRAM = """
import sys, tailrace
options = {"model": sys.argv[1], "kv_cache_config": {"event_buffer_max_size": 1024}}
tailrace.launch_smg_server("127.0.0.1", int(sys.argv[2]), options, "mine")
print("returned")
"""


@pytest.fixture(scope="module")
def guarded():
    """A GGUF model and an embedding model, behind a key."""
    with Server(None, GGUF, EMBEDDER, "--grpc_port", 0, "--api_key", "secret", api_key="secret") as server:
        server.wait_for_log(f"Serving {EMBEDDER}")
        yield server


def health(stub):
    return stub.HealthCheck(proto.HealthCheckRequest(), timeout=60, wait_for_ready=True).status


def is_healthy(stub):
    with suppress(grpc.RpcError):
        return health(stub) == "OK"


def test_the_model_and_the_server_describe_themselves(stub):
    info = stub.GetModelInfo(proto.GetModelInfoRequest())
    assert (info.model_id, info.max_input_len, info.max_seq_len, info.vocab_size) == (SMOL, 8191, 8192, 49152)
    assert (info.hidden_size, info.num_layers, info.num_heads) == (576, 30, 9)
    assert info.supported_features == ["guided_decoding", "kv_events"]
    server = stub.GetServerInfo(proto.GetServerInfoRequest())
    assert (server.version, server.world_size) == (tailrace.__version__, 1)


def test_the_bundle_has_the_tokenizer_and_the_chat_template(stub, smol, tmp_path):
    bundle_of(stub).extractall(tmp_path)
    sent, own = Tokenizer.load(tmp_path), Tokenizer.load(smol)
    messages = [{"role": "user", "content": "Hello"}]
    assert sent.render_chat(messages) == own.render_chat(messages)
    assert list(map(sent.encode, TEXTS)) == list(map(own.encode, TEXTS))
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"eos_token_id": [2]}


def test_a_gguf_model_has_a_bundle_too(guarded):
    sent = tokenizers.Tokenizer.from_buffer(bundle_of(stub_of(guarded), metadata=KEY).read("tokenizer.json"))
    own = Tokenizer.from_gguf(resolve_tokenizer(str(GGUF)))
    assert [sent.encode(text).ids for text in TEXTS] == list(map(own.encode, TEXTS))


def test_only_the_health_check_needs_no_key(guarded):
    stub = stub_of(guarded)
    assert health(stub) == "OK"
    failure("UNAUTHENTICATED", lambda: completes(stub, request([5])))
    failure("UNAUTHENTICATED", lambda: next(stub.SubscribeKvEvents(common.SubscribeKvEventsRequest())))


def test_max_tokens_gives_way_to_the_context(guarded):
    stub = stub_of(guarded)
    context = stub.GetModelInfo(proto.GetModelInfoRequest(), metadata=KEY).max_seq_len
    (complete,) = completes(stub, request([5] * (context - 1), max_tokens=2**32 - 1), metadata=KEY)
    assert complete.completion_tokens == 1


def test_embed_uses_the_only_embedding_model(guarded, stub):
    def embed(stub, ids, *metadata):
        return stub.Embed(
            proto.EmbedRequest(request_id="e", tokenized={"input_token_ids": ids}), metadata=[*KEY, *metadata]
        )

    ids, own = [101, 7592, 102], stub_of(guarded)
    expected = guarded.client(strict=False).embeddings.create(model=EMBEDDER, input=ids).data[0].embedding
    reply = embed(own, ids)
    assert (reply.request_id, reply.prompt_tokens, reply.embedding) == ("e", 3, expected)
    assert "add_special_tokens" in failure("INVALID_ARGUMENT", lambda: embed(own, [7592]))
    assert embed(own, [7592], ("add_special_tokens", "true")).embedding == expected
    assert embed(own, [7592], ("add_special_tokens", "false")).prompt_tokens == 1
    assert "empty" in failure("INVALID_ARGUMENT", lambda: embed(own, []))
    assert "context length" in failure("INVALID_ARGUMENT", lambda: embed(own, ids * 1000))
    assert "cannot embed" in failure("INVALID_ARGUMENT", lambda: embed(stub, ids))


def test_health_and_open_calls_follow_the_load_and_a_crash(tmp_path):
    strings = Strings(tmp_path)
    strings.pull("hold_load")
    with Server(
        GGUF, "--grpc", KV_EVENTS, "--chat_template", TEMPLATE, strings=strings, ready=False
    ) as server:
        stub = stub_of(server)
        assert failure("UNAVAILABLE", lambda: health(stub)) == "The model is loading."
        failure("UNAVAILABLE", lambda: completes(stub, request([5])))
        strings.release("hold_load")
        server.wait_for_log("Serving ")
        assert health(stub) == "OK"
        assert json.loads(bundle_of(stub).read("tokenizer_config.json"))["chat_template"] == TEMPLATE

        strings.pull("slow", 20)
        events = stub.SubscribeKvEvents(common.SubscribeKvEventsRequest())
        stream = stub.Generate(request([5], streaming=True, **ENDLESS))
        next(events), next(stream)
        strings.pull("crash")
        assert "engine has failed" in failure("INTERNAL", lambda: list(stream))
        failure("UNAVAILABLE", lambda: list(events))
        assert server.process.wait(30) == 1


def test_a_draining_server_says_so_and_finishes_its_streams(tmp_path):
    with Server(GGUF, "--grpc", "--shutdown_grace", 60, strings=Strings(tmp_path)) as server:
        stub = stub_of(server)
        server.strings.pull("slow", 20)
        next(stream := stub.Generate(request([5], streaming=True, max_tokens=100, ignore_eos=True)))
        with server.strings.pulled("hold"):
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: health(stub) == "The server is shutting down.")
            failure("UNAVAILABLE", lambda: completes(stub, request([5])))
            server.strings.release("slow")
        assert list(stream)[-1].complete.finish_reason == "length"
        assert server.process.wait(30) == 0


def launch(model, port):
    command = [sys.executable, "-c", PROGRAM, str(model), str(port)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_program_serves_until_a_signal_without_waiting_for_subscribers():
    (port,) = free_ports(1)
    options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    with launch(GGUF, port) as program:
        try:
            stub = TrtllmServiceStub(grpc.insecure_channel(f"127.0.0.1:{port}", options))
            wait_until(lambda: is_healthy(stub))
            assert stub.GetModelInfo(proto.GetModelInfoRequest()).model_id == "mine"
            assert completes(stub, request([5], ignore_eos=True))[0].completion_tokens == 8
            next(events := stub.SubscribeKvEvents(common.SubscribeKvEventsRequest()))
            program.send_signal(signal.SIGTERM)
            assert "shut down" in failure("UNAVAILABLE", lambda: list(events))
            assert (program.communicate(timeout=30)[0], program.returncode) == ("returned\n", 0)
        finally:
            program.kill()


def test_a_program_requires_the_key_of_the_environment(monkeypatch):
    monkeypatch.setenv("TAILRACE_API_KEY", "secret")
    (port,) = free_ports(1)
    options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    with launch(GGUF, port) as program:
        try:
            stub = TrtllmServiceStub(grpc.insecure_channel(f"127.0.0.1:{port}", options))
            wait_until(lambda: is_healthy(stub))
            failure("UNAUTHENTICATED", lambda: completes(stub, request([5])))
            assert completes(stub, request([5], ignore_eos=True), metadata=KEY)[0].completion_tokens == 8
        finally:
            program.kill()


@pytest.mark.parametrize("blank", [None, ""])
def test_a_program_cannot_blank_out_the_key_of_the_environment(monkeypatch, tmp_path, blank):
    monkeypatch.setenv("TAILRACE_API_KEY", "secret")
    with pytest.raises(tailrace.ConfigError, match=r"is set in \$TAILRACE_API_KEY"):
        tailrace.launch_smg_server("127.0.0.1", 0, {"model": str(tmp_path), "api_key": blank})


def test_a_program_gets_the_error_of_a_failed_load(tmp_path):
    program = launch(tmp_path, 0)
    assert "CheckpointError" in program.communicate(timeout=60)[1].splitlines()[-1]
    assert program.returncode == 1


def test_a_taken_port_is_found_before_the_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(tailrace.ConfigError, match=str(port)):
            tailrace.launch_smg_server("127.0.0.1", port, {"model": str(tmp_path)})


def test_a_program_sets_up_its_own_logging(tmp_path):
    with pytest.raises(tailrace.ConfigError, match="log_level"):
        tailrace.launch_smg_server("127.0.0.1", 0, {"model": str(tmp_path), "log_level": "debug"})
