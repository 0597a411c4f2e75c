"""How long a card would sit idle while HTTP and detokenizing serve many streams.

The real server runs on a backend whose steps take a fixed time and no CPU, with the engine on a thread
and then in a process of its own.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import time
from functools import partialmethod

from benchmarks.gpu.instant import InstantBackend
from tailrace.backends.interface import Step

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
MEASURED_STEPS = 1000


class ReportingBackend(InstantBackend):
    def __init__(self, *_: object) -> None:
        self._streams, milliseconds = json.loads(os.environ["FRONT_END_LOAD"])
        super().__init__(milliseconds / 1000)
        self._full: list[float] = []

    def submit(self, step: Step) -> None:
        super().submit(step)
        if len(step.sampled) == self._streams:
            self._full.append(self.ends[-1][0])
            if len(self._full) == MEASURED_STEPS + 1:
                idle = 1 - MEASURED_STEPS * self._step_seconds / (self._full[-1] - self._full[0])
                print(f"idle {max(idle, 0):.1%}", flush=True)


async def stream(port: int) -> int:
    """Returns the number of events."""
    body = json.dumps({"prompt": "Hello", "max_tokens": 2 * MEASURED_STEPS, "stream": True})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    headers = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    events = (await reader.read()).count(b"data: {")
    writer.close()
    return events


async def streams(port: int, count: int) -> list[int]:
    return await asyncio.wait_for(asyncio.gather(*(stream(port) for _ in range(count))), 300)


def measure(count: int, milliseconds: float, is_apart: bool) -> str:
    flags = [
        MODEL,
        "--port=0",
        "--device=cpu",
        f"--max_batch_size={count}",
        f"--set=engine_process={is_apart}",
    ]
    server = subprocess.Popen(
        [sys.executable, "-m", "benchmarks.front_end", "serve", *flags],
        env={
            **os.environ,
            "FRONT_END_LOAD": json.dumps([count, milliseconds]),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        assert server.stdout
        port = next(
            int(found[1]) for line in server.stdout if (found := re.search(r"Serving .*?:(\d+):", line))
        )
        began = time.perf_counter()
        events = asyncio.run(streams(port, count))
        rate = count * 2 * MEASURED_STEPS / (time.perf_counter() - began)
    finally:
        server.terminate()
        log = server.communicate()[0]
    idle = re.search(r"idle (\S+)", log)
    if idle is None or not all(events):
        raise SystemExit(f"The streams never all ran at once, or one failed:\n{log[-2000:]}")
    return f"{idle[1]} idle, {rate:,.0f} tokens/s delivered"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--step_ms", type=float, default=5)
    args = parser.parse_args()
    for name, is_apart in ("thread", False), ("process", True):
        print(
            f"{args.streams} streams, steps of {args.step_ms:g} ms, engine in a {name}:",
            measure(args.streams, args.step_ms, is_apart),
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        from tailrace import cli
        from tailrace.service import loading

        loading.load_backend = ReportingBackend
        loading.EngineProcess.__init__ = partialmethod(
            loading.EngineProcess.__init__, module="benchmarks.front_end"
        )
        cli.main(sys.argv[1:])
    elif len(sys.argv) == 2 and sys.argv[1].isdigit():
        from tailrace.engine import worker

        worker.main(ReportingBackend)
    else:
        main()
