"""A front end under test, and streams that stay open through it."""

import re
import threading
from collections import Counter

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import Server, wait_until

PATIENCE = 300
REPLICA = ":replica"
"""In the process title of a replica's actor."""
# With steps of 100 ms, it outlasts any test.
ENDLESS = {"model": "mock", "max_tokens": 8000}
MOCKER_TIME = {"step_ms": 100, "token_ms": 0}


class Front(Server):
    subcommand = "replicas"

    def wait_for_log(self, pattern):
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.log), PATIENCE)
        return super().wait_for_log(pattern)

    def by_replica(self, name, **labels):
        """A metric of the mocker. Empty if the replicas were too slow to report."""
        reply, values = self.get("/metrics"), Counter()
        labels |= {"model_name": "mock"}
        for family in text_string_to_metric_families(reply.body.decode() if reply.status == 200 else ""):
            for sample in family.samples:
                if sample.name == f"tailrace_{name}" and labels.items() <= sample.labels.items():
                    values[sample.labels["replica"]] += sample.value
        return values

    def wait_for_running(self, *counts):
        """Until the replicas run these numbers of requests, in rising order."""
        wait_until(lambda: tuple(sorted(self.by_replica("requests_running").values())) == counts, PATIENCE)

    def wait_for_replicas(self, count):
        wait_until(lambda: self.get("/health").json().get("replicas") == count, PATIENCE)


class OpenStream(threading.Thread):
    """Reads an endless stream with the openai package, until it is closed or fails."""

    def __init__(self, front, prompt):
        super().__init__(daemon=True)
        self.chunks, self.error = 0, None
        self._client, self._prompt, self._is_closed = front.client(strict=False), prompt, False
        self.start()

    def run(self):
        try:
            with self._client.completions.create(prompt=self._prompt, stream=True, **ENDLESS) as stream:
                for _ in stream:
                    self.chunks += 1
                    if self._is_closed:
                        return
        except openai.OpenAIError as error:
            self.error = error

    def stop_soon(self):
        """At its next chunk."""
        self._is_closed = True

    def close(self):
        self.stop_soon()
        self.join(PATIENCE)
        assert not self.is_alive()
