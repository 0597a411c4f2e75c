"""Real `tailrace serve` processes on loopback, and small models for them."""

import http.client
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import smol_folder
from tests.support.toy import save_toy

ROOT = Path(__file__).parents[2]
VOCAB_SIZE = 49152
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
BASE_BODIES = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 16, "temperature": 0},
    CHAT: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16, "temperature": 0},
}


def save_talking_toy(folder, **generation_config):
    """Random weights with SmolLM2's tokenizer and context: for tests that need many tokens, not sense."""
    folder = save_toy(folder, vocab_size=VOCAB_SIZE, max_position_embeddings=8192)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smol_folder() / name, folder / name)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, **generation_config}))
    return folder


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


@cache
def _tls_context():
    """Each client would otherwise read the system's certificates again."""
    return ssl.create_default_context()


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def events(self):
        """The JSON of each event of a stream that ended properly."""
        assert self.status == 200, self.body
        assert self.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = self.body.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def error(self, status):
        """The error object, once its status and shape are checked."""
        assert self.status == status, self.body
        assert self.headers["content-type"] == "application/json"
        error = self.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error


class Server:
    """With `strings`, the backend is a puppet. Leaving the `with` block kills what is left."""

    subcommand = "serve"

    def __init__(
        self,
        model,
        *flags,
        strings=None,
        api_key=None,
        port=0,
        env=None,
        ready=True,
        prefix=(),
        free_memory=None,
    ):
        launcher = ["tailrace"] if strings is None else ["tests.support.puppet", strings.folder]
        if free_memory is not None:
            launcher = ["tests.support.small_host", free_memory]
        command = [
            *prefix,
            sys.executable,
            "-m",
            *launcher,
            self.subcommand,
            *filter(None, [model]),
            "--port",
            port,
            *flags,
        ]
        self.model = str(model)
        self.strings = strings
        self.headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._api_key = api_key or "none"
        self._launch(command, env, ready)

    def _launch(self, command, env, ready):
        self._log = tempfile.NamedTemporaryFile(mode="ab")  # noqa: SIM115
        environment = {name: value for name, value in os.environ.items() if name != "TAILRACE_API_KEY"}
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env=environment | (env or {}),
            stdout=self._log,
            stderr=self._log,
        )
        try:
            line = self.wait_for_log(r"Listening on .*\n")[0]
            ports = {
                scheme: int(port) for scheme, port in re.findall(r"(http|grpc)s?://127\.0\.0\.1:(\d+)", line)
            }
            self.port, self.grpc_port = ports.get("http"), ports.get("grpc")
            if ready:
                self.wait_for_log("Serving ")
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    def wait_for_log(self, pattern):
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.log))
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    def client(self, strict=True):
        """The package's own types forbid the nulls that OpenAI sends in completion chunks and echoes,
        so those are read with `strict=False`."""
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=self._api_key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=_tls_context()),
            _strict_response_validation=strict,
        )

    @property
    def grpc_address(self):
        return f"127.0.0.1:{self.grpc_port}"

    def channel(self):
        import grpc

        sizes = [(f"grpc.max_{way}_message_length", -1) for way in ("send", "receive")]
        return grpc.insecure_channel(self.grpc_address, [("grpc.enable_http_proxy", 0), *sizes])

    def begin(self, method, path, body=None, headers=None):
        """Sends a request, and returns its connection with the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request(method, path, body, self.headers if headers is None else headers)
        return connection

    def begin_post(self, path, **fields):
        return self.begin("POST", path, json.dumps(BASE_BODIES[path] | fields))

    def request(self, method, path, body=None, headers=None):
        return finish(self.begin(method, path, body, headers))

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, **fields):
        """`fields` replace or add to a small greedy request."""
        return finish(self.begin_post(path, **fields))

    def reply(self, path, **fields):
        response = self.post(path, **fields)
        assert response.status == 200, response.body
        return response.json()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples]
        (value,) = (
            s.value for s in samples if s.name == f"tailrace_{name}" and labels.items() <= s.labels.items()
        )
        return value

    def wait_for_metrics(self, **values):
        wait_until(lambda: all(self.metric(name) == value for name, value in values.items()))

    def wait_until_idle(self):
        self.wait_for_metrics(requests_running=0, requests_waiting=0, kv_cache_blocks_in_use=0)


def finish(connection):
    try:
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())
    finally:
        connection.close()
