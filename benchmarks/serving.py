"""Speed as a server: HTTP against the Python API, clients against llama-server, and with a busy core."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

import tailrace
from benchmarks import options
from benchmarks.client import completion, gaps_of, run_clients
from benchmarks.compare import SETTLE_SECONDS
from benchmarks.engines import OURS, WORKER_PEERS, Engines
from benchmarks.models import FORMATS, MODELS, Shape
from benchmarks.peers import LLAMA_PACKAGE
from benchmarks.results import Recorder
from benchmarks.servers import llama_server, tailrace_server
from benchmarks.summary import ENGINE_TITLES, Spread
from benchmarks.table import markdown_table, rate_text
from benchmarks.workloads import CELLS, random_prompt, rotations

REQUESTS_PER_CLIENT = 2
SPIN_WHILE_PARENT_LIVES = """
import os, sys
os.sched_setaffinity(0, [int(sys.argv[1])])
print(flush=True)
while os.getppid() == int(sys.argv[2]):
    sum(range(100_000))
"""


def main() -> None:
    parts = {"http": http_against_api, "clients": against_llama_server, "busy": with_a_busy_core}
    parser = options.make_parser(__doc__)
    options.add_choices(parser, "--parts", parts)
    parser.add_argument("--model", choices=MODELS, default="360M", help="of SmolLM2")
    parser.add_argument("--format", choices=FORMATS, default="q4_0", help="of the weights")
    parser.add_argument("--clients", type=options.count, nargs="+", default=[1, 8, 32], help="at once")
    options.add_choices(parser, "--busy_engines", OURS + WORKER_PEERS, ["tailrace"])
    options.add_round_flags(parser)
    args = parser.parse_args()
    engines, recorder = options.begin(args)
    if not all(engines.supports(name, args.format) for name in ["tailrace", *args.busy_engines]):
        parser.error(f"an engine that was asked for has no {args.format}")
    recorder.run.versions["tailrace"] = tailrace.__version__
    print(f"SmolLM2-{args.model} {args.format.upper()}, {recorder.run.setting.describe()}")
    for part in args.parts:
        print(f"\n{parts[part](engines, recorder, args)}", flush=True)


def http_against_api(engines: Engines, recorder: Recorder, args: argparse.Namespace) -> str:
    workload, vocab_size = CELLS["batch"].shrunk(args.shrink), Shape.of(args.model).vocab_size
    settings = engines.tailrace_options(args.model, args.format)
    with (
        engines.start("tailrace", args.model, args.format) as worker,
        tailrace_server(settings, engines.peers.log("tailrace-server")) as server,
    ):

        def measure(way: str, prompts: list[list[int]], new_tokens: int) -> float:
            time.sleep(SETTLE_SECONDS)
            if way == "api":
                return workload.tokens_per_second(worker.generate(prompts, new_tokens))
            return run_clients(server.port, [[completion(prompt, new_tokens)] for prompt in prompts])[0]

        rates: dict[str, list[float]] = {"http": [], "api": []}
        for way in rates:
            measure(way, workload.shrunk(32).fresh_prompts(vocab_size), 2)
        recorder.add(part="http", model=args.model, format=args.format, workload=workload, rounds=rates)
        for order in rotations(list(rates), args.rounds):
            prompts = workload.fresh_prompts(vocab_size)
            for way in order:
                rates[way].append(measure(way, prompts, workload.new_tokens))
                recorder.save()
    ratio = Spread.of_ratios(rates["http"], rates["api"]).text(unit="×")
    row = [workload.describe(), *(rate_text(statistics.median(each)) for each in rates.values()), ratio]
    return markdown_table(["Tokens/s", "HTTP, streamed", "Python API", "Ratio"], [row])


def against_llama_server(engines: Engines, recorder: Recorder, args: argparse.Namespace) -> str:
    recorder.run.versions["llama.cpp"] = f"in {LLAMA_PACKAGE.replace('==', ' ')}"
    rows = []
    for clients in args.clients:
        rates, gaps = _serve_clients(engines, recorder, args, clients)
        row = [str(clients)]
        for figures in (rates, gaps):
            row += [rate_text(statistics.median(each)) for each in figures.values()]
            row.append(Spread.of_ratios(*figures.values()).text(unit="×"))
        rows.append(row)
    header = ["Clients", "Tailrace, tokens/s", "llama-server, tokens/s", "Ratio"]
    return markdown_table([*header, "Tailrace, p99 gap, ms", "llama-server, p99 gap, ms", "Ratio"], rows)


def _serve_clients(
    engines: Engines, recorder: Recorder, args: argparse.Namespace, clients: int
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Tokens per second and the 99th-percentile gap in milliseconds, by server and round."""
    sizes, vocab_size = CELLS["batch"].shrunk(args.shrink), Shape.of(args.model).vocab_size
    # Outputs differ in length, so that prompts arrive while other requests decode.
    lengths = range(sizes.new_tokens // 2, sizes.new_tokens * 3 // 2 + 1)
    settings = engines.tailrace_options(args.model, args.format)
    with (
        llama_server(engines, args.model, args.format, clients, sizes.prompt_tokens + lengths.stop) as theirs,
        tailrace_server(settings, engines.peers.log("tailrace-server")) as ours,
    ):
        ports = {"tailrace": ours.port, "llama-server": theirs.port}
        rates: dict[str, list[float]] = {name: [] for name in ports}
        gaps: dict[str, list[float]] = {name: [] for name in ports}
        tokens_per_event: dict[str, list[float]] = {name: [] for name in ports}
        recorder.add(
            part="clients",
            model=args.model,
            format=args.format,
            clients=clients,
            requests_per_client=REQUESTS_PER_CLIENT,
            prompt_tokens=sizes.prompt_tokens,
            new_tokens=[lengths[0], lengths[-1]],
            rounds=rates,
            p99_gap_ms=gaps,
            tokens_per_event=tokens_per_event,
        )
        for port in ports.values():
            run_clients(port, [[completion(random_prompt(4, vocab_size), 2)] for _ in range(clients)])
        for order in rotations(list(ports), args.rounds):
            requests = [
                [
                    completion(random_prompt(sizes.prompt_tokens, vocab_size), random.choice(lengths))
                    for _ in range(REQUESTS_PER_CLIENT)
                ]
                for _ in range(clients)
            ]
            for name in order:
                time.sleep(SETTLE_SECONDS)
                rate, streams = run_clients(ports[name], requests)
                rates[name].append(rate)
                gaps[name].append(1000 * float(np.percentile([g for s in streams for g in gaps_of(s)], 99)))
                events = sum(len(stream.arrivals) for stream in streams)
                tokens_per_event[name].append(sum(stream.output_tokens for stream in streams) / events)
                recorder.save()
    return rates, gaps


def with_a_busy_core(engines: Engines, recorder: Recorder, args: argparse.Namespace) -> str:
    vocab_size, rows = Shape.of(args.model).vocab_size, []
    for name in args.busy_engines:
        with _only_cpus(engines.threads) as cpus, engines.start(name, args.model, args.format) as worker:
            worker.generate([random_prompt(32, vocab_size)], 2)
            for cell in ("prefill", "decode"):
                workload = CELLS[cell].shrunk(args.shrink)
                rates: dict[str, list[float]] = {"busy": [], "quiet": []}
                labels = {"model": args.model, "format": args.format, "engine": name}
                recorder.add(part="busy", **labels, workload=workload, rounds=rates)
                for order in rotations(list(rates), args.rounds):
                    for state in order:
                        with ExitStack() as stack:
                            if state == "busy":
                                stack.enter_context(_busy_process(cpus[0]))
                            time.sleep(SETTLE_SECONDS)
                            timing = worker.generate(workload.fresh_prompts(vocab_size), workload.new_tokens)
                        rates[state].append(workload.tokens_per_second(timing))
                        recorder.save()
                medians = [rate_text(statistics.median(each)) for each in rates.values()]
                ratio = Spread.of_ratios(rates["busy"], rates["quiet"]).text(unit="×")
                rows.append([ENGINE_TITLES[name], workload.describe(), *medians, ratio])
    return markdown_table(["Engine", "Tokens/s", "One core busy", "Quiet", "Ratio"], rows, labels=2)


@contextmanager
def _only_cpus(count: int) -> Iterator[list[int]]:
    """Processes started within have no spare core to move to."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus := sorted(allowed)[:count])
    try:
        yield cpus
    finally:
        os.sched_setaffinity(0, allowed)


@contextmanager
def _busy_process(cpu: int) -> Iterator[None]:
    command = [sys.executable, "-c", SPIN_WHILE_PARENT_LIVES, str(cpu), str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    main()
