"""What each protocol costs, on the mocker: the whole server on one core, and the client on another.

Tokens share a message when the server falls behind. So streams run twice: with no delay, where they
share many, and at a GPU's pace, where a server that keeps up sends each alone.
"""

import argparse
import os
import statistics
import time
from contextlib import closing
from itertools import pairwise

import psutil

from benchmarks.dialects import DIALECTS, Dialect
from benchmarks.mocker_server import MockerServer, mocker_server

TARGET_TOKENS_PER_S = 20_000
TARGET_ADDED_MS = 1

LATENCY_STEP_MS = 5
LATENCY_TOKENS = 10
WARM_UP_REQUESTS = 3
WARM_UP_TOKENS = 4


def throughput(server: MockerServer, dialect: Dialect, streams: int, tokens: int) -> list[str]:
    """From the first request sent to the last stream's end."""
    process = psutil.Process(server.pid)
    bodies = [dialect.request(streams + index, tokens) for index in range(streams)]
    with closing(dialect.connect(server, streams)) as client:
        client.run([dialect.request(index, WARM_UP_TOKENS) for index in range(streams)])
        server_cpu, client_cpu, began = sum(process.cpu_times()[:2]), time.process_time(), time.perf_counter()
        client.run(bodies)
        seconds, client_cpu = time.perf_counter() - began, time.process_time() - client_cpu
        server_cpu = sum(process.cpu_times()[:2]) - server_cpu
    arrivals = list(dialect.arrivals(client, tokens))
    messages, total = sum(map(len, arrivals)), streams * tokens
    return [
        f"{total / seconds:,.0f}",
        f"{messages / seconds:,.0f}",
        f"{1e6 * server_cpu / total:.1f}",
        f"{max(each[0][0] for each in arrivals) - began:.2f}",
        f"{server_cpu / seconds:.0%}",
        f"{client_cpu / seconds:.0%}",
        _verdict(total / seconds >= TARGET_TOKENS_PER_S),
    ]


def latency(server: MockerServer, dialect: Dialect, requests: int) -> list[str]:
    """What is left after the step's own time, on an open connection. The mocker's late waking counts too."""
    first, later = [], []
    with closing(dialect.connect(server, 1)) as client:
        for number in range(WARM_UP_REQUESTS + requests):
            body = dialect.request(number, LATENCY_TOKENS)
            sent = time.perf_counter()
            client.run([body])
            (arrivals,) = dialect.arrivals(client, LATENCY_TOKENS)
            if number >= WARM_UP_REQUESTS:
                times = [arrival for arrival, count in arrivals for _ in range(count)]
                first.append(times[0] - sent)
                later += [after - before for before, after in pairwise(times)]
    added = [1000 * statistics.median(seconds) - LATENCY_STEP_MS for seconds in (first, later)]
    return [*(f"{each:.2f}" for each in added), _verdict(max(added) < TARGET_ADDED_MS)]


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "missed"


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_heading(*cells: str) -> None:
    print()
    _print_row(*cells)
    _print_row("---", *["---:"] * (len(cells) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--protocols", nargs="+", choices=DIALECTS, default=list(DIALECTS))
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=400, help="Of each stream.")
    parser.add_argument("--step_ms", type=float, nargs="+", default=[0, 10], help="One table for each.")
    parser.add_argument("--requests", type=int, default=40, help="For the medians of a single stream.")
    args = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("The server and the client each need a core.")
    os.sched_setaffinity(0, [cores[0]])

    for step_ms in args.step_ms:
        pace = f"steps of {step_ms:g} ms" if step_ms else "no delay"
        _print_heading(
            f"{args.streams} streams, {pace}",
            *("Tokens/s", "Messages/s", "Server CPU, µs a token", "Slowest first token, s"),
            *("Server busy", "Client busy"),
            f"{TARGET_TOKENS_PER_S:,} tokens/s",
        )
        with mocker_server(step_ms, f"--max_batch_size={args.streams}", core=cores[-1]) as server:
            for name in args.protocols:
                _print_row(name, *throughput(server, DIALECTS[name], args.streams, args.tokens))

    _print_heading(
        "One stream, median ms added", "First token", "Each later one", f"Under {TARGET_ADDED_MS} ms"
    )
    # A step queued behind another would hide the engine's own time.
    with mocker_server(LATENCY_STEP_MS, "--set=disable_overlap_scheduler=true", core=cores[-1]) as server:
        for name in args.protocols:
            _print_row(name, *latency(server, DIALECTS[name], args.requests))


if __name__ == "__main__":
    main()
