"""SMG's own stub, and the real gateway on loopback."""

import hashlib
import http.client
import io
import os
import socket
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import grpc
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import trtllm_service_pb2 as proto
from smg_grpc_proto.generated.trtllm_service_pb2_grpc import TrtllmServiceStub

from tests.support.server import finish, wait_until

PROMPT = [504, 3575, 282, 4649, 314]
KV_EVENTS = "--set=kv_cache_config.event_buffer_max_size=16384"
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def stub_of(server):
    return TrtllmServiceStub(server.channel())


def request(prompt=PROMPT, **fields):
    """`fields` replace or add to a small greedy request."""
    base = {"tokenized": {"input_token_ids": prompt}, "max_tokens": 8, "sampling_config": {"temperature": 0}}
    return proto.GenerateRequest(**base | fields)


def completes(stub, message, **options):
    return [each.complete for each in stub.Generate(message, **options) if each.HasField("complete")]


def failure(status, call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    assert caught.value.code().name == status, caught.value.details()
    return caught.value.details()


def finished(server, reason):
    """The counter is absent until its first sequence."""
    is_there = f'finish_reason="{reason}"' in server.get("/metrics").body.decode()
    return server.metric("requests_finished_total", finish_reason=reason) if is_there else 0


def bundle_of(stub, **options):
    *chunks, last = stub.GetTokenizer(common.GetTokenizerRequest(), **options)
    data = b"".join(chunk.data for chunk in (*chunks, last))
    assert not any(chunk.sha256 for chunk in chunks)
    assert last.sha256 == hashlib.sha256(data).hexdigest()
    return zipfile.ZipFile(io.BytesIO(data))


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


class Gateway:
    def __init__(self, workers, tokenizer, *flags, ready=True):
        self.port, self._metrics_port = free_ports(2)
        command = [
            *(Path(sys.executable).with_name("smg"), "launch", "--host", "127.0.0.1", "--port", self.port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", self._metrics_port),
            *("--worker-urls", *(f"grpc://{worker.grpc_address}" for worker in workers)),
            *("--tokenizer-path", tokenizer, *flags),
        ]
        self._log = tempfile.NamedTemporaryFile(mode="ab")  # noqa: SIM115
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=environment | {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": f"http://127.0.0.1:{self.port}"},
            stdout=self._log,
            stderr=self._log,
        )
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        try:
            if ready:
                self.wait_for_workers(len(workers))
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.log[-4000:])
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def wait_for_workers(self, count):
        def is_ready():
            assert self.process.poll() is None, self.log
            try:
                response = _get(self.port, "/readiness")
            except ConnectionError:
                return False
            return response.status == 200 and response.json()["healthy_workers"] == count

        wait_until(is_ready)

    def metric(self, name, worker=None, **labels):
        """The sum of the samples that match."""
        labels |= {} if worker is None else {"worker": f"grpc://{worker.grpc_address}"}
        families = text_string_to_metric_families(_get(self._metrics_port, "/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == f"smg_{name}" and labels.items() <= s.labels.items())


def _get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", path)
    return finish(connection)
