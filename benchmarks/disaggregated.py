"""Gaps between tokens while long prompts arrive: a context and a generation server against two replicas.

Each worker is pinned to one core. The front and the client have no core of their own.
"""

import argparse
import asyncio
import json
import os
import re
import secrets
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.client import HOST, completion, gaps_of, stream
from benchmarks.models import MODELS
from benchmarks.servers import Server
from benchmarks.summary import Spread
from tailrace.bench.load import Reply

SHORT_PROMPT, STREAM_TOKENS, TOKENS_AFTER_LONG_PROMPT = 4, 64, 8


class Front(Server):
    def __init__(self, config: dict[str, Any], folder: Path) -> None:
        self._config, self._path = config, folder / "front.yaml"
        super().__init__([sys.executable, "-m", "tailrace", "disaggregated"], folder / "front.log")

    def _with_address(self, command: list[str]) -> list[str]:
        self._path.write_text(json.dumps(self._config | {"hostname": HOST, "port": self.port}))
        return [*command, "-c", str(self._path)]


def worker(args: argparse.Namespace, core: int, path: Path, **options: object) -> Server:
    """With no guessed tokens, so that each event is one token."""
    options |= {"device": "cpu", "threads": 1, "speculative_config": None}
    options |= {"scheduler_config": {"target_step_ms": args.target_step_ms}}
    path.write_text(json.dumps(options))
    command = ["taskset", "-c", str(core), sys.executable, "-m", "tailrace", "serve", MODELS[args.model]]
    return Server([*command, "--config", str(path)], path.with_suffix(".log"))


async def one_round(args: argparse.Namespace, ports: list[int], seed: int) -> dict[str, float]:
    """Streams and long prompts are dealt to the ports in turn. Prompts never repeat."""
    random, began = np.random.default_rng(seed), time.perf_counter()
    long_prompts = random.integers(100, 40000, (args.arrivals, args.prompt)).tolist()
    end = began + args.arrivals * args.interval

    async def keep_streaming(number: int) -> list[Reply]:
        own, streams = np.random.default_rng([seed, number]), []
        while time.perf_counter() < end:
            request = completion(own.integers(100, 40000, SHORT_PROMPT).tolist(), STREAM_TOKENS)
            streams.append(await stream(ports[number % len(ports)], request))
        return streams

    async def arrive(number: int) -> float:
        await asyncio.sleep(number * args.interval)
        sent, request = time.perf_counter(), completion(long_prompts[number], TOKENS_AFTER_LONG_PROMPT)
        return (await stream(ports[number % len(ports)], request)).arrivals[0] - sent

    clients, waits = await asyncio.gather(
        asyncio.gather(*map(keep_streaming, range(args.streams))),
        asyncio.gather(*map(arrive, range(args.arrivals))),
    )
    streams = [each for client in clients for each in client]
    gaps = [
        gap * 1000
        for each in streams
        for gap, at in zip(gaps_of(each), each.arrivals, strict=False)
        if at < end
    ]
    return {
        "Median gap, ms": float(np.median(gaps)),
        "99th-percentile gap, ms": float(np.percentile(gaps, 99)),
        "Longest gap, ms": max(gaps),
        "Streams' tokens/s": sum(at < end for each in streams for at in each.arrivals) / (end - began),
        "Long prompt's first token, ms": float(np.median(waits)) * 1000,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=1024, help="tokens of a long prompt")
    parser.add_argument("--arrivals", type=int, default=4, help="long prompts in a round")
    parser.add_argument("--interval", type=float, default=6, help="seconds between them")
    parser.add_argument("--target_step_ms", type=float, default=200, help="of every worker")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2:
        raise SystemExit("This needs two cores.")
    folder, key = (
        Path(tempfile.mkdtemp(prefix="tailrace-")),
        {"internal_request_auth_key": secrets.token_hex(16)},
    )
    rounds: dict[str, list[dict[str, float]]] = {"Two replicas": [], "Disaggregated": []}
    with ExitStack() as cleanup:
        start = cleanup.enter_context
        replicas = [start(worker(args, core, folder / f"replica{core}.yaml")) for core in cores]
        context, generation = (
            start(worker(args, core, folder / f"{role}.yaml", server_role=role, **key))
            for core, role in zip(cores, ("context", "generation"), strict=True)
        )
        groups = {
            f"{role}_servers": {"urls": [f"{HOST}:{server.port}"]}
            for role, server in (("context", context), ("generation", generation))
        }
        front = start(Front(groups | key, folder))
        sides = list(zip(rounds, ([each.port for each in replicas], [front.port]), strict=True))
        for port in (port for _, ports in sides for port in ports):
            asyncio.run(stream(port, completion(list(range(100, 200)), 8)))
        for turn in range(args.rounds):
            for name, ports in sides[:: -1 if turn % 2 else 1]:
                rounds[name].append(asyncio.run(one_round(args, ports, turn)))
        moved = re.search(r"^tailrace_kv_transfers_total\S* (\S+)", generation.get("/metrics") or "", re.M)
        if not moved or float(moved[1]) != 1 + args.rounds * args.arrivals:
            raise SystemExit(f"Not every long prompt was handed over. The logs are in {folder}.")
    shutil.rmtree(folder)
    print(f"| | {' | '.join(rounds)} |\n|---|---|---|")
    for figure in rounds["Two replicas"][0]:
        cells = (Spread.of([each[figure] for each in side]).text(0) for side in rounds.values())
        print(f"| {figure} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
