"""Two replicas on Ray Serve against two independent servers, with one core for each engine.

Ray's own processes, the front end and the client all run on those two cores too. The servers are measured
before and after the replicas, with no Ray running, and the better figure counts.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks import namespace
from benchmarks.client import completion, stream
from benchmarks.models import MODELS, Shape, checkpoint_folder
from benchmarks.ray_cluster import ray_cluster
from benchmarks.ray_front import RayFront, pinned
from benchmarks.servers import Server
from benchmarks.workloads import random_prompt


def tokens_per_second(ports: Sequence[int], args: argparse.Namespace) -> float:
    """The clients are shared out among the ports, and each sends its requests one after another."""
    vocab_size = Shape.of(args.model).vocab_size

    async def client(port: int, requests: int, prompt_tokens: int, new_tokens: int) -> int:
        prompts = [random_prompt(prompt_tokens, vocab_size) for _ in range(requests)]
        return sum([(await stream(port, completion(each, new_tokens))).output_tokens for each in prompts])

    async def crowd(*sizes: int) -> float:
        began = time.perf_counter()
        clients = (client(ports[index % len(ports)], *sizes) for index in range(args.clients))
        return sum(await asyncio.gather(*clients)) / (time.perf_counter() - began)

    asyncio.run(crowd(1, 4, 4))
    return asyncio.run(crowd(args.requests, args.prompt_tokens, args.new_tokens))


def independent_servers(args: argparse.Namespace, cores: Sequence[int], logs: Path) -> float:
    command = [sys.executable, "-m", "tailrace", "serve", str(checkpoint_folder(args.model)), "--threads=1"]
    with ExitStack() as cleanup:
        servers = [
            cleanup.enter_context(Server([*pinned(core), *command], logs / str(core))) for core in cores
        ]
        return tokens_per_second([server.port for server in servers], args)


def replicas(args: argparse.Namespace, cores: Sequence[int], logs: Path) -> float:
    with (
        ray_cluster(cpus=1, cores=cores) as cluster,
        RayFront(cluster, checkpoint_folder(args.model), 2, ["--threads=1"], logs / "front") as front,
    ):
        return tokens_per_second([front.port], args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=2, help="of each client")
    parser.add_argument("--prompt_tokens", type=int, default=128)
    parser.add_argument("--new_tokens", type=int, default=128)
    args = parser.parse_args()
    checkpoint_folder(args.model)  # Nothing can be downloaded inside.
    namespace.move_inside()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise SystemExit("This needs two cores.")
    os.sched_setaffinity(0, cores)
    rates = []
    with tempfile.TemporaryDirectory() as logs:
        for measure in independent_servers, replicas, independent_servers:
            rates.append(measure(args, cores, Path(logs)))
            print(f"{measure.__name__.replace('_', ' ')}: {rates[-1]:,.1f} output tokens/s", flush=True)
    print(f"The replicas reach {rates[1] / max(rates[0], rates[2]):.1%} of the independent servers.")


if __name__ == "__main__":
    main()
