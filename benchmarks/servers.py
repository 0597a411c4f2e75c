"""Starts and stops `tailrace serve` and llama-server, on loopback."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

from benchmarks.client import HOST
from benchmarks.engines import Engines
from benchmarks.peers import NO_TELEMETRY

START_SECONDS = 300


class Server:
    def __init__(self, command: list[str], log: Path) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self._log = log
        command = self._with_address(command)
        with log.open("w") as output:
            self.started = time.perf_counter()
            self.process = subprocess.Popen(
                command,
                env={**os.environ, **NO_TELEMETRY},
                stdout=output,
                stderr=output,
            )

    def _with_address(self, command: list[str]) -> list[str]:
        return [*command, "--host", HOST, "--port", str(self.port)]

    def __enter__(self) -> Self:
        """Returns once the model can answer."""
        try:
            while self.get("/health") is None:
                if self.process.poll() is not None or time.perf_counter() > self.started + START_SECONDS:
                    raise SystemExit(f"A server did not start. Its output is in {self._log}.")
                time.sleep(0.01)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def get(self, route: str) -> str | None:
        connection = http.client.HTTPConnection(HOST, self.port, timeout=60)
        try:
            connection.request("GET", route)
            reply = connection.getresponse()
            return reply.read().decode() if reply.status == 200 else None
        except ConnectionError:
            return None
        finally:
            connection.close()


def tailrace_server(options: dict[str, Any], log: Path) -> Server:
    """Speculation is off unless `options` has it."""
    flags = [
        f"--{name}={value}" for name, value in options.items() if name not in ("model", "speculative_config")
    ]
    flags.append(f"--set=speculative_config={json.dumps(options.get('speculative_config'))}")
    return Server([sys.executable, "-m", "tailrace", "serve", options["model"], *flags], log)


def llama_server(
    engines: Engines, model: str, format: str, slots: int, slot_tokens: int, *flags: str
) -> Server:
    peers = engines.peers
    command = [str(peers.llama_binaries() / "llama-server"), "--model", str(peers.gguf(model, format))]
    command += ["--threads", str(engines.threads), "--flash-attn", "on"]
    command += ["--parallel", str(slots), "--ctx-size", str(slots * slot_tokens)]
    # Prompts never repeat, so saving them would only cost it time.
    command += ["--cache-ram", "0", "--offline", "--no-ui", *flags]
    return Server(command, peers.log("llama-server"))
