"""How many replicas one front end can feed, on the mocker.

The front end has one core to itself. The replicas, Ray and the client share another, which fills up first.
So what is measured is the front end's CPU time, and the number of replicas that would fill its core is
calculated from that. A figure is sound while the replicas deliver nearly all that their steps allow.
"""

import argparse
import os
import tempfile
from pathlib import Path

import psutil

from benchmarks import namespace
from benchmarks.client import completion, run_clients
from benchmarks.models import Shape, checkpoint_folder
from benchmarks.ray_cluster import ray_cluster
from benchmarks.ray_front import RayFront
from benchmarks.workloads import random_prompt

MODEL = "135M"  # for its tokenizer
PROMPT_TOKENS = 128
CLIENT_TOKENS = 512
"""What each client asks for, in one request or in several."""
NEW_TOKENS = (512, 64)


def measure(front: RayFront, replicas: int, new_tokens: int, args: argparse.Namespace) -> str:
    vocab_size, process = Shape.of(MODEL).vocab_size, psutil.Process(front.process.pid)

    def clients(requests: int, tokens: int) -> list[list[dict[str, object]]]:
        return [
            [completion(random_prompt(PROMPT_TOKENS, vocab_size), tokens) for _ in range(requests)]
            for _ in range(replicas * args.streams)
        ]

    run_clients(front.port, clients(1, 4))
    before = sum(process.cpu_times()[:2])
    rate, streams = run_clients(front.port, clients(CLIENT_TOKENS // new_tokens, new_tokens))
    tokens = sum(each.output_tokens for each in streams)
    token_seconds = (sum(process.cpu_times()[:2]) - before) / tokens
    replica_rate = args.streams * 1000 / args.step_ms
    return (
        f"| {replicas} | {new_tokens} | {rate:,.0f} | {rate / (replicas * replica_rate):.0%} "
        f"| {rate * token_seconds:.0%} | {token_seconds * 1e6:.0f} | {1 / token_seconds / replica_rate:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--streams", type=int, default=32, help="of each replica")
    parser.add_argument("--step_ms", type=float, default=20)
    args = parser.parse_args()
    folder = checkpoint_folder(MODEL)  # Nothing can be downloaded inside.
    namespace.move_inside()
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise SystemExit("This needs two cores.")
    os.sched_setaffinity(0, cores[1:])
    times = {"step_ms": args.step_ms, "token_ms": 0, "context_token_ms": 0}
    flags = ["--backend=mocker", *(f"--set=mocker_config.{name}={value}" for name, value in times.items())]
    print(f"Each replica has {args.streams} streams, and steps of {args.step_ms:g} ms.\n")
    print(
        "| Replicas | Tokens a request | Tokens/s | Of what the steps allow | Front end's core in use "
        "| Its µs for a token | Replicas that would fill it |\n|---|---|---|---|---|---|---|"
    )
    with ray_cluster(cpus=max(args.replicas)) as cluster, tempfile.TemporaryDirectory() as logs:
        for replicas in args.replicas:
            with RayFront(cluster, folder, replicas, flags, Path(logs, "front"), cores[0]) as front:
                for new_tokens in NEW_TOKENS:
                    print(measure(front, replicas, new_tokens, args), flush=True)


if __name__ == "__main__":
    main()
