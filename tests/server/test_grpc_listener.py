"""What every gRPC service gets from the listener, and TLS on both ports."""

import http.client
import ssl

import grpc
import pytest
import trustme
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from smg_grpc_proto import trtllm_service_pb2 as smg
from smg_grpc_proto.generated.trtllm_service_pb2_grpc import TrtllmServiceStub

from tests.support.server import Server, wait_until

KSERVE, SMG = "inference.GRPCInferenceService", "trtllm.TrtllmService"
SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


def code_of(call, *arguments, **options):
    try:
        call(*arguments, timeout=30, **options)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def long_generation(channel):
    request = smg.GenerateRequest(
        request_id="a", tokenized={"input_token_ids": [5]}, max_tokens=300, ignore_eos=True, streaming=True
    )
    stream = TrtllmServiceStub(channel).Generate(request, timeout=60)
    next(stream)
    return stream


def test_health_from_load_to_drain(talking_toy, strings):
    strings.pull("hold_load")
    with (
        Server(talking_toy, "--grpc", "--shutdown_grace", 100, strings=strings, ready=False) as server,
        server.channel() as channel,
    ):
        health = HealthStub(channel)
        assert (
            health.Check(HealthCheckRequest(service="liveness"), wait_for_ready=True, timeout=60).status
            == SERVING
        )
        watch = health.Watch(HealthCheckRequest(), timeout=60)
        assert next(watch).status == health.Check(HealthCheckRequest(service=KSERVE)).status == NOT_SERVING
        assert code_of(health.Check, HealthCheckRequest(service="other")) == "NOT_FOUND"
        strings.release("hold_load")
        assert next(watch).status == SERVING
        strings.pull("slow", 10)
        stream = long_generation(channel)
        with strings.pulled("hold"):
            server.process.terminate()
            assert next(watch).status == NOT_SERVING
            strings.release("slow")
        assert list(stream)[-1].complete.completion_tokens == 300
        assert server.process.wait(30) == 0  # Though the watch is still open.
        assert server.port is None and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("cause", "status", "exit_code"), [("crash", "INTERNAL", 1), ("grace", "UNAVAILABLE", 0)]
)
def test_open_calls_are_told_why_they_end(talking_toy, strings, cause, status, exit_code):
    strings.pull("slow", 10)
    with (
        Server(talking_toy, "--grpc_port", 0, "--shutdown_grace", 0, strings=strings) as server,
        server.channel() as channel,
    ):
        stream = long_generation(channel)
        strings.pull("crash") if cause == "crash" else server.process.terminate()
        with pytest.raises(grpc.RpcError, match=r"engine has failed|shut down") as caught:
            list(stream)
        assert (caught.value.code().name, server.process.wait(30)) == (status, exit_code)


def test_the_key_reflection_and_bad_messages():
    with (
        Server(None, "--echo_model", "--grpc_port", 0, "--api_key", "k") as server,
        server.channel() as channel,
    ):
        metadata, live = (channel.unary_unary(f"/{KSERVE}/Server{name}") for name in ("Metadata", "Live"))
        assert code_of(live, b"") == code_of(HealthStub(channel).Check, HealthCheckRequest()) == "OK"
        assert (
            code_of(metadata, b"")
            == code_of(metadata, b"", metadata=[("x-api-key", "j")])
            == "UNAUTHENTICATED"
        )
        for key in ("x-api-key", "k"), ("authorization", "Bearer k"):
            assert code_of(metadata, b"", metadata=[key]) == "OK"
        assert code_of(metadata, b"\xff", metadata=[key]) == "INVALID_ARGUMENT"
        assert code_of(live, b"\x08\0" * 2**17) == "INVALID_ARGUMENT"
        assert code_of(metadata, bytes(2**25 + 1), metadata=[key]) == "RESOURCE_EXHAUSTED"
        with pytest.raises(grpc.RpcError, match="API key"):
            ProtoReflectionDescriptorDatabase(channel).get_services()
    with Server(None, "--echo_model", "--grpc") as server, server.channel() as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {KSERVE, SMG, "grpc.health.v1.Health"} <= set(database.get_services())
        pool = DescriptorPool(database)
        assert pool.FindServiceByName(KSERVE).methods_by_name["ModelStreamInfer"].client_streaming
        assert pool.FindServiceByName(SMG).methods_by_name["GetTokenizer"].server_streaming


@pytest.mark.parametrize("is_mutual", [False, True])
def test_tls(tmp_path, is_mutual):
    authority = trustme.CA()
    own, callers = authority.issue_cert("127.0.0.1"), authority.issue_cert("caller.example")
    own.private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    flags = [
        "--ssl_certfile",
        tmp_path / "own.pem",
        *["--ssl_ca_certs", tmp_path / "authority.pem"] * is_mutual,
    ]

    def answers(shows_certificate):
        context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        pair = ()
        if shows_certificate:
            callers.configure_cert(context)
            pair = callers.private_key_pem.bytes(), callers.cert_chain_pems[0].bytes()
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context, timeout=30)
        try:
            connection.request("GET", "/health")
            over_http = connection.getresponse().status == 200
        except OSError:
            over_http = False
        connection.close()
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *pair)
        with grpc.secure_channel(
            server.grpc_address, credentials, [("grpc.enable_http_proxy", 0)]
        ) as channel:
            return over_http, code_of(HealthStub(channel).Check, HealthCheckRequest()) == "OK"

    with Server(None, "--echo_model", "--grpc_port", 0, *flags) as server:
        wait_until(lambda: answers(True) == (True, True))
        assert answers(False) == (not is_mutual, not is_mutual)
        with server.channel() as plain:
            assert code_of(HealthStub(plain).Check, HealthCheckRequest()) == "UNAVAILABLE"


def test_http_alone_imports_no_other_protocol(talking_toy):
    with Server(talking_toy, env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        assert server.get("/health").status == 200
        imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
    assert "uvicorn" in imported
    assert not imported & {"grpc", "google.protobuf", "tailrace.protocols.kserve", "torch", "transformers"}
