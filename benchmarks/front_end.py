"""How long a GPU would sit idle while HTTP and detokenizing serve many streams.

The real server runs on the mocker, whose steps take a fixed time, with the engine on a thread and then in
a process of its own.
"""

import argparse
import statistics
import time
from contextlib import closing

from benchmarks.dialects import DIALECTS, Arrivals
from benchmarks.mocker_server import mocker_server

TOKENS = 2000


def seconds_per_step(arrivals: Arrivals) -> float:
    """Over a stream's middle half, when all the others run too."""
    times = [arrival for arrival, count in arrivals for _ in range(count)]
    return (times[3 * TOKENS // 4] - times[TOKENS // 4]) / (TOKENS // 2)


def measure(streams: int, step_ms: float, is_apart: bool) -> str:
    dialect = DIALECTS["completions"]
    with (
        mocker_server(step_ms, f"--max_batch_size={streams}", f"--set=engine_process={is_apart}") as server,
        closing(dialect.connect(server, streams)) as client,
    ):
        began = time.perf_counter()
        client.run([dialect.request(index, TOKENS) for index in range(streams)])
        rate = streams * TOKENS / (time.perf_counter() - began)
    idle = 1 - step_ms / 1000 / statistics.median(map(seconds_per_step, dialect.arrivals(client, TOKENS)))
    return f"{max(idle, 0):.1%} idle, {rate:,.0f} tokens/s delivered"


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
    main()
