"""The application under Ray Serve's own command and proxies, and a start that fails."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.replicas.clients import MOCKER_TIME, PATIENCE, REPLICA, Front, OpenStream
from tests.support.server import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


class Proxy(Front):
    """Only the client's side of a server."""

    def __init__(self, port):
        self.port, self.headers, self._api_key = port, {}, "none"

    def is_up(self):
        try:
            return self.get("/health").status == 200
        except ConnectionError:
            return False


def test_serve_run_scales_with_the_load(ray_cluster, smol, tmp_path):
    scaling = {"max_replicas": 2, "target_ongoing_requests": 2, "look_back_period_s": 1.5}
    options = {"model": str(smol), "served_model_name": "mock", "backend": "mocker"}
    options |= {"mocker_config": MOCKER_TIME}
    options |= {"autoscaling_config": scaling | {"upscale_delay_s": 0, "downscale_delay_s": 1}}
    application = {"name": "llm", "import_path": "tailrace.replicas.application:build", "args": options}
    config = {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": 8123}}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config | {"applications": [application]}))
    command = [Path(sys.executable).with_name("serve"), "run", tmp_path / "serve.yaml"]
    front = Proxy(8123)
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: process.poll() is not None or front.is_up(), PATIENCE)
            assert process.poll() is None
            front.wait_for_replicas(1)
            reply = front.client().chat.completions.create(
                model="mock", messages=[{"role": "user", "content": "Hello"}], max_tokens=3
            )
            assert reply.usage.completion_tokens == 3

            streams = [OpenStream(front, f"Stream {index}") for index in range(4)]
            front.wait_for_running(0, 4)
            streams.append(late := OpenStream(front, "For the new replica"))
            front.wait_for_running(1, 4)
            for stream in streams[1:4]:
                stream.close()
            # Each replica has a stream now, so the one that is to go must let its own run on.
            front.wait_for_replicas(1)
            counts = {stream: stream.chunks + 30 for stream in (streams[0], late)}
            wait_until(lambda: all(each.error or each.chunks > n for each, n in counts.items()), PATIENCE)
            assert [stream.error for stream in streams] == [None] * 5
            for stream in counts:
                stream.close()
            wait_until(lambda: sum(map(len, ray_cluster.actors(REPLICA))) == 1, PATIENCE)
        finally:
            process.kill()
            subprocess.run([sys.executable, "-c", "from ray import serve; serve.shutdown()"], check=True)


def test_a_model_that_does_not_load_is_one_line(ray_cluster, tmp_path):
    with Front(tmp_path / "absent", "--num_replicas=1", ready=False) as front:
        assert front.process.wait(PATIENCE) == 1
        assert front.log.splitlines()[-1].startswith("tailrace: error: The replicas did not start")
        assert "absent" in front.log.splitlines()[-1] and "Traceback" not in front.log
