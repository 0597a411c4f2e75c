"""A server under ten times the load that it can take, and beside clients that hold on and do nothing.

The server is the mocker, on one core, and the clients have another.
"""

import argparse
import asyncio
import os
import re
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.idlers import IDLE_CLIENTS, IDLERS
from benchmarks.models import MODELS
from tailrace.bench.errors import RefusedError
from tailrace.bench.load import Result, generate_load
from tailrace.bench.options import Load, Mix
from tailrace.bench.stress.deployment import Deployment, started
from tailrace.bench.stress.grpc_client import GrpcClient
from tailrace.bench.stress.http_client import HttpClient, requests_of
from tailrace.bench.stress.own_load import Generate
from tailrace.bench.stress.watch import Watch

BATCH, QUEUE, STEP_MS = 32, 64, 20


@asynccontextmanager
async def serving(core: int, batch: int) -> AsyncIterator[tuple[HttpClient, dict[str, Generate]]]:
    command = ["taskset", "-c", core, sys.executable, "-m", "tailrace", "serve", MODELS["135M"], "--port=0"]
    command += ["--grpc_port=0", "--backend=mocker", f"--max_batch_size={batch}", f"--max_queue_size={QUEUE}"]
    times = {"step_ms": STEP_MS, "token_ms": 0, "context_token_ms": 0}
    command += [f"--set=mocker_config.{name}={value}" for name, value in times.items()]
    command += ["--set=kv_cache_config.max_tokens=16000000"]
    async with AsyncExitStack() as cleanup:
        log = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "log")
        server = cleanup.enter_context(started(command, log, os.environ))
        while not (found := re.search(r"on (\S+) and grpc://(\S+),.*Serving ", log.read_text(), re.DOTALL)):
            if server.process.poll() is not None:
                raise SystemExit(server.complaint())
            await asyncio.sleep(0.1)
        deployment = Deployment(found[1], found[2], MODELS["135M"], None)
        http, grpc = HttpClient(deployment), GrpcClient(deployment, found[2])
        cleanup.push_async_callback(http.close)
        cleanup.push_async_callback(grpc.close)
        yield http, {"http": http.generate, "kserve": grpc.kserve, "smg": grpc.smg}


async def run(generate: Generate, load: Load, watch: Watch) -> tuple[list[Result], list[Result]]:
    """The answered and the refused. Any other end is a fault."""

    async def poll() -> None:
        while True:
            await watch.poll_health()
            await asyncio.sleep(0.1)

    results: list[Result] = []
    polling = asyncio.create_task(poll())
    requests = requests_of(Mix(), str(time.time()))
    await generate_load((partial(generate, each, lambda: None) for each in requests), load, results.append)
    polling.cancel()
    if faults := {each.error for each in results} - {None, str(RefusedError(None))}:
        raise SystemExit(f"Requests failed: {faults}")
    return [each for each in results if each.reply], [each for each in results if not each.reply]


def steady_rate(answered: list[Result], seconds: float) -> float:
    """Tokens/s in the last three quarters of the time in which requests were sent."""
    began = min(each.start for each in answered)
    tokens = sum(
        reply.output_tokens * np.mean([seconds / 4 < at - began <= seconds for at in reply.arrivals])
        for reply in (each.reply for each in answered)
        if reply
    )
    return float(tokens) / (0.75 * seconds)


def took(results: list[Result], rank: int) -> float:
    return float(np.percentile([each.end - each.start for each in results], rank))


async def overload(core: int, seconds: float) -> None:
    print("| | Requests/s | Of the peak throughput | Refusal, p99 | Slowest health poll | Slowest answer |")
    print("|---" * 6 + "|")
    async with serving(core, BATCH) as (client, protocols):
        for name, generate in protocols.items():
            answered, _ = await run(
                generate, Load(concurrency=2 * BATCH, duration=seconds), Watch(client, 10)
            )
            peak, watch = steady_rate(answered, seconds), Watch(client, 10)
            flood = Load(request_rate=10 * peak / Mix().output_mean, duration=seconds)
            answered, refused = await run(generate, flood, watch)
            print(
                f"| {name} | {(len(answered) + len(refused)) / seconds:.0f} "
                f"| {steady_rate(answered, seconds) / peak:.1%} | {1000 * took(refused, 99):.0f} ms "
                f"| {1000 * max(watch.health_seconds):.0f} ms | {took(answered, 100):.1f} s |"
            )


async def idlers(core: int, seconds: float) -> None:
    async def row(protocol: str, name: str) -> None:
        watch = Watch(client, 10)
        answered, _ = await run(protocols[protocol], Load(concurrency=8, duration=seconds), watch)
        last = await watch.read()
        print(
            f"| {protocol}, {name} | {last.open_requests:.0f} | {steady_rate(answered, seconds):.0f} "
            f"| {1000 * max(watch.health_seconds):.0f} ms | {(last.memory_bytes or 0) / 1e6:.0f} MB |"
        )

    print("\n| | Open requests | Tokens/s of 8 other clients | Slowest health poll | Server's memory |")
    print("|---" * 5 + "|")
    for protocol, holding_on in IDLERS.items():
        async with serving(core, 2 * IDLE_CLIENTS) as (client, protocols):
            await row(protocol, "alone")
            async with holding_on(client.deployment):
                for turn in range(1, 4):
                    await row(protocol, f"with them, round {turn}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12, help="of each round")
    options = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise SystemExit("This needs two cores.")
    os.sched_setaffinity(0, cores[1:])
    for trial in overload, idlers:
        asyncio.run(trial(cores[0], options.seconds))


if __name__ == "__main__":
    main()
