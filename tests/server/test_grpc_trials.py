"""A small pool, a stall, a crash and SIGKILL, as KServe's and SMG's clients meet them."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from smg_grpc_proto.generated.trtllm_service_pb2 import HealthCheckRequest
from tritonclient.grpc.service_pb2 import ServerReadyRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.kserve.clients import typed_request
from tests.smg.clients import request, stub_of
from tests.support.server import Server, wait_until

FLAGS = "--served_model_name=m", "--grpc_port=0"


class Clients:
    def __init__(self, server):
        self.kserve, self.smg = GRPCInferenceServiceStub(server.channel()), stub_of(server)

    def begin(self, max_tokens, seed=1, streaming=True):
        """A call of each protocol."""
        fields = {"max_tokens": max_tokens, "ignore_eos": True, "streaming": streaming}
        text = typed_request("m", "a", seed=seed, **fields)
        ids = request([5], sampling_config={"seed": seed}, **fields)
        return self.kserve.ModelStreamInfer(iter([text]), timeout=120), self.smg.Generate(ids, timeout=120)

    def begin_endless(self):
        calls = self.begin(8000)
        for call in calls:
            next(call)
        return calls

    def readiness(self):
        is_ready = self.kserve.ServerReady(ServerReadyRequest()).ready
        try:
            return is_ready, self.smg.HealthCheck(HealthCheckRequest()).status == "OK"
        except grpc.RpcError:
            return is_ready, False


def ending(call):
    """KServe gives a request's error within its stream."""
    try:
        return list(call)[-1].error_message
    except grpc.RpcError as error:
        return f"{error.code().name}: {error.details()}"


def test_a_small_pool_and_then_a_crash(talking_toy, strings):
    def answers(seed):
        (text,), (ids,) = clients.begin(90, seed, streaming=False)
        return text.infer_response.outputs[0].contents.bytes_contents[0], ids.complete.output_token_ids

    pool_flags = "--set=kv_cache_config.max_tokens=256", "--set=kv_cache_config.enable_block_reuse=false"
    with Server(talking_toy, *FLAGS, *pool_flags, strings=strings) as server, ThreadPoolExecutor(4) as pool:
        clients = Clients(server)
        alone = list(map(answers, range(4)))
        assert server.metric("preemptions_total") == 0
        with strings.pulled("hold"):
            together = pool.map(answers, range(4))
            wait_until(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 8)
        assert list(together) == alone
        assert server.metric("preemptions_total") > 0
        server.wait_until_idle()

        with strings.pulled("hold"):
            calls = clients.begin(100)
            wait_until(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 2)
            strings.pull("crash")
        assert all("engine has failed" in ending(call) for call in calls)
        assert server.process.wait(30) == 1


def test_a_stall_and_then_sigkill_and_a_restart(talking_toy, strings):
    strings.pull("slow")
    with Server(talking_toy, *FLAGS, "--stall_timeout=1", strings=strings) as first:
        clients = Clients(first)
        with strings.pulled("hold"):
            assert all("stalled" in ending(call) for call in clients.begin(8000))
            assert clients.readiness() == (False, False)
        wait_until(lambda: clients.readiness() == (True, True))
        calls = clients.begin_endless()
    assert all(ending(call).startswith("UNAVAILABLE") for call in calls)
    with Server(None, "--echo_model", "--grpc", port=first.grpc_port) as second:
        assert GRPCInferenceServiceStub(second.channel()).ServerReady(ServerReadyRequest()).ready
