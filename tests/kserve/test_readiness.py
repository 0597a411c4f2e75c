import json
import signal

from tests.kserve.clients import (
    TOY,
    grpc_client,
    http_client,
    is_final,
    plain_stub,
    refused,
    tensors,
    typed_request,
)
from tests.support.puppet import Strings
from tests.support.server import Server, finish, wait_until


def test_probes_and_requests_through_a_servers_life(toy, tmp_path):
    strings = Strings(tmp_path)
    strings.pull("hold_load")
    flags = "--served_model_name", TOY, "--grpc_port", 0, "--api_key", "k", "--stall_timeout", 1
    with (
        Server(toy, *flags, "--shutdown_grace", 60, strings=strings, api_key="k", ready=False) as server,
        grpc_client(server) as over_grpc,
        http_client(server) as over_http,
        plain_stub(server) as stub,
    ):

        def check(reason):
            for client in over_http, over_grpc:
                assert client.is_server_live()
                assert client.is_server_ready() == client.is_model_ready(TOY) == (reason is None)
                if reason:
                    with refused("UNAVAILABLE", reason):
                        client.infer(TOY, tensors(client, text_input="a"), headers=dict(server.headers))

        def stream(**parameters):
            request = typed_request(TOY, "a", "open", ignore_eos=True, **parameters)
            return stub.ModelStreamInfer(iter([request]), metadata=list(server.headers.items()))

        check("loading")
        assert server.request("POST", "/v2/repository/index").json()[0]["state"] == "LOADING"
        strings.release("hold_load")
        server.wait_for_log("Serving ")
        check(None)

        for client in over_grpc, over_http:
            with refused("UNAUTHENTICATED", "key"):
                client.get_model_metadata(TOY)
            with refused("UNAUTHENTICATED", "key"):
                client.infer(TOY, tensors(client, text_input="a"))
        unknown = server.request("GET", "/v2/models/other/ready", headers={})
        assert (unknown.status, unknown.json()) == (404, {"name": "other", "ready": False})

        with strings.pulled("hold"):
            events = server.begin(
                "POST", f"/v2/models/{TOY}/generate_stream", json.dumps({"text_input": "a"})
            )
            (failure,) = stream()
            assert failure.error_message.startswith("[request id: open] The engine has stalled")
            assert is_final(failure.infer_response)
            assert finish(events).body.startswith(b'data: {"error":"The engine has stalled')
            check("stalled")
        wait_until(over_grpc.is_server_ready)

        with strings.pulled("slow", 10):
            responses = stream(max_tokens=300)
            next(responses)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not over_grpc.is_server_ready())
            check("shutting down")
        *_, last = responses
        assert is_final(last.infer_response)
        assert last.infer_response.parameters["completion_tokens"].int64_param == 300
        assert server.process.wait(30) == 0
