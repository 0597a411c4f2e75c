import json
import time
from collections import defaultdict

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tailrace.protocols.grpc import MAX_MESSAGE_BYTES
from tailrace.protocols.kserve.grpc import MAX_OPEN_REQUESTS
from tests.kserve.clients import (
    FOREVER,
    TOY,
    complete,
    grpc_client,
    is_final,
    open_stream,
    tensors,
    typed_request,
)
from tests.support.server import Server, wait_until


def echo_request(id, size=1):
    inputs = [{"name": "x", "datatype": "UINT8", "shape": [size]}]
    return service_pb2.ModelInferRequest(
        model_name="echo", id=id, inputs=inputs, raw_input_contents=[bytes(size)]
    )


@pytest.mark.parametrize("empty_final", [False, True])
def test_requests_share_a_stream_and_each_has_one_final_response(server, empty_final):
    results, parameters = defaultdict(list), {"seed": 1, "n": 2, "max_tokens": 100}
    with grpc_client(server) as client, open_stream(client) as receive:
        with server.strings.pulled("slow", 10):
            for id, streaming in ("a", True), ("b", True), ("whole", False):
                client.async_stream_infer(
                    TOY,
                    tensors(client, text_input=id, streaming=np.array([streaming])),
                    request_id=id,
                    parameters=parameters,
                    enable_empty_final_response=empty_final,
                )
            finals = 0
            while finals < 3:
                result, _ = receive()
                results[result.get_response().id].append(result)
                finals += is_final(result.get_response())
                if "a" in results:
                    server.strings.release("slow")
        assert len(results["a"]) > 1 and len(results["whole"]) == 1
        for id, own in results.items():
            assert [is_final(each.get_response()) for each in own] == [False] * (len(own) - 1) + [True]
            texts = sum((each.as_numpy("text_output") for each in own[1:]), own[0].as_numpy("text_output"))
            assert [text.decode() for text in texts] == complete(client, TOY, id, **parameters)
            assert own[-1].as_numpy("finish_reason").tolist() == [b"length"] * 2


def test_streamed_token_ids_join_to_the_whole(server, stub):
    def token_ids(streaming):
        request = typed_request(TOY, "Hello", streaming=streaming, seed=1, max_tokens=100, detokenize=False)
        request.outputs.add(name="token_ids")
        responses = stub.ModelStreamInfer(iter([request]))
        return (list(each.infer_response.outputs[0].contents.int_contents) for each in responses)

    with server.strings.pulled("slow", 10):
        first = next(stream := token_ids(True))
    pieces = [first, *stream]
    assert len(pieces) > 1 and [[token for piece in pieces for token in piece]] == list(token_ids(False))


def test_an_error_names_its_request_and_spares_the_stream(server):
    with grpc_client(server) as client, open_stream(client) as receive:
        client.async_stream_infer("absent", tensors(client, text_input="a"), request_id="lost")
        assert receive()[1].message().startswith("[request id: lost] The model 'absent' does not exist")
        client.async_stream_infer("echo", tensors(client, x="still here"))
        assert receive()[0].as_numpy("x").tolist() == [b"still here"]


def test_an_error_is_its_requests_final_response(stub):
    too_big = echo_request("big", MAX_MESSAGE_BYTES - 50)
    requests = [typed_request(TOY, "a", "bad", top_p=2), too_big, echo_request("good")]
    responses = list(stub.ModelStreamInfer(iter(requests)))
    errors = {each.infer_response.id: each.error_message for each in responses}
    assert [is_final(each.infer_response) for each in responses] == [True] * 3
    assert "'top_p'" in errors["bad"] and "The response has" in errors["big"] and not errors["good"]


def test_a_full_stream_is_not_read_until_a_request_ends(server, stub):
    held = [typed_request(TOY, "a", str(number), max_tokens=1) for number in range(MAX_OPEN_REQUESTS - 1)]
    last = typed_request(TOY, "a", "last", max_tokens=1)
    with server.strings.pulled("hold"):
        responses = stub.ModelStreamInfer(iter([*held, echo_request("within"), last, echo_request("beyond")]))
        assert next(responses).infer_response.id == "within"
        time.sleep(0.3)  # Long enough for an echo that was not held back.
    ids = [each.infer_response.id for each in responses]
    assert ids[0] != "beyond"
    assert sorted(ids) == sorted([*(each.id for each in held), "last", "beyond"])


def test_a_client_that_does_not_read_is_held_back(stub):
    sent, request = [], echo_request("", 2**22)

    def requests():
        for number in range(64):
            sent.append(number)
            yield request

    responses = stub.ModelStreamInfer(requests())
    wait_until(lambda: len(sent) > 8)
    time.sleep(0.5)
    assert len(sent) < 32
    responses.cancel()


@pytest.mark.parametrize("call", ["stream", "unary", "infer", "generate", "generate_stream"])
def test_a_client_that_leaves_stops_the_work(server, stub, call):
    with server.strings.pulled("slow"):
        if call == "stream":
            leave = stub.ModelStreamInfer(iter([typed_request(TOY, "a", **FOREVER)] * 2)).cancel
        elif call == "unary":
            leave = stub.ModelInfer.future(typed_request(TOY, "a", streaming=False, n=2, **FOREVER)).cancel
        else:
            inputs = [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]}]
            body = {"inputs": inputs} if call == "infer" else {"text_input": "a"}
            body["parameters"] = FOREVER | {"n": 2}
            leave = server.begin("POST", f"/v2/models/{TOY}/{call}", json.dumps(body)).close
        server.wait_for_metrics(requests_running=2)
        leave()
        wait_until(lambda: server.metric("requests_running") == 0, timeout=60)  # They would run for 80 s.
        server.wait_until_idle()
    assert "Traceback" not in server.log and "ERROR" not in server.log


def test_sigterm_waits_for_a_streams_answers_to_be_read(toy):
    # Without probing, the client's window stays smaller than an answer.
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    flags = "--served_model_name", TOY, "--echo_model", "--grpc_port", 0
    with (
        Server(toy, *flags, "--shutdown_grace", 60) as server,
        grpc.insecure_channel(server.grpc_address, options) as channel,
    ):
        server.wait_for_log(f"Serving {TOY} ")
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        requests = [echo_request(id, 2**21) for id in "abcd"]
        # Requests are read in order, so this one's token shows that the others have arrived.
        requests.append(typed_request(TOY, "a", "e", streaming=False, max_tokens=1))
        responses = stub.ModelStreamInfer(iter(requests), timeout=120, wait_for_ready=True)
        first = next(responses)
        server.wait_for_metrics(generation_tokens_total=1)
        time.sleep(0.3)  # For their decoding, on other threads.
        server.process.terminate()
        time.sleep(1.5)
        answers = [each.infer_response for each in (first, *responses)]
        assert sorted(each.id for each in answers if each.outputs) == list("abcde")
        assert server.process.wait(30) == 0
