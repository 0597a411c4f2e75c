"""`tailrace serve` on the mocker, with steps of one known length."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
SERVED_NAME = "mock"

_START_SECONDS = 60


class MockerServer(NamedTuple):
    pid: int
    http_port: int
    grpc_port: int


@contextmanager
def mocker_server(step_ms: float, *flags: str, core: int | None = None) -> Iterator[MockerServer]:
    command = [
        *([] if core is None else ["taskset", "--cpu-list", str(core)]),
        *(sys.executable, "-m", "tailrace", "serve", MODEL, f"--served_model_name={SERVED_NAME}"),
        *("--backend=mocker", "--host=127.0.0.1", "--port=0", "--grpc_port=0", "--shutdown_grace=0"),
        f"--set=mocker_config.step_ms={step_ms}",
        "--set=mocker_config.token_ms=0",
        "--set=mocker_config.context_token_ms=0",
        *flags,
    ]
    environment = {name: value for name, value in os.environ.items() if name != "TAILRACE_API_KEY"}
    with (
        tempfile.NamedTemporaryFile("ab") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while "Serving " not in (text := Path(log.name).read_text()):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"The server did not start:\n{text[-2000:]}")
                time.sleep(0.05)
            ports = dict(re.findall(r"(http|grpc)://127\.0\.0\.1:(\d+)", text))
            yield MockerServer(process.pid, int(ports["http"]), int(ports["grpc"]))
        finally:
            process.terminate()
