"""Sets up the peers, times every engine in interleaved rounds, and writes results, a table and a chart."""

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import options
from benchmarks.engines import OURS, PEERS, Engines, Worker
from benchmarks.ik_llama import IkLlama
from benchmarks.models import CHECKPOINTS, FORMATS, USUAL_FORMATS, Shape, gguf_weight_bytes
from benchmarks.report import write_report
from benchmarks.results import Recorder, Speed, read_runs
from benchmarks.tuning import best_for_long_context
from benchmarks.workloads import CELLS, Workload, rotations
from tailrace.backends import measure_limits

# Long enough for the last engine's threads to stop spinning.
SETTLE_SECONDS = 0.3


def main() -> None:
    parser = options.make_parser(__doc__)
    options.add_choices(parser, "--models", CHECKPOINTS, ["360M", "1.7B"])
    options.add_choices(parser, "--formats", FORMATS, USUAL_FORMATS)
    options.add_choices(parser, "--cells", CELLS, [cell for cell in CELLS if cell != "long_prefill"])
    options.add_choices(parser, "--engines", OURS + PEERS, ["tailrace", *PEERS])
    options.add_round_flags(parser)
    parser.add_argument("--setup_only", action="store_true", help="makes peers and model files, and stops")
    parser.add_argument(
        "--redraw",
        nargs="+",
        type=Path,
        metavar="JSON",
        help="only writes table and chart, named as --results",
    )
    args = parser.parse_args()
    if args.redraw:
        write_report([run for path in args.redraw for run in read_runs(path)], options.results_path(args))
        return

    engines, recorder = options.begin(args)
    for model in args.models:
        for name in args.engines:
            for format in engines.formats_of(name, args.formats):
                engines.peers.gguf(model, format)
                with engines.start_timed(name, model, format) as worker:
                    recorder.run.versions[name] = worker.version()
    if not args.setup_only:
        for model in args.models:
            compare_model(engines, recorder, model, args)
        write_report(recorder.runs, recorder.path)


def compare_model(engines: Engines, recorder: Recorder, model: str, args: argparse.Namespace) -> None:
    formats = {name: usable for name in args.engines if (usable := engines.formats_of(name, args.formats))}

    def compare_cells(cells: list[str], settings: dict[str, dict[str, Any]]) -> None:
        for format in args.formats:
            used = {name: settings[name] for name in formats if format in formats[name]}
            if not used:
                continue
            with ExitStack() as stack:
                workers = {
                    n: stack.enter_context(engines.start_timed(n, model, format, **used[n])) for n in used
                }
                held = [
                    each.step_bytes() for n, each in workers.items() if n in OURS and isinstance(each, Worker)
                ]
                sizes = Shape.of(model), min([gguf_weight_bytes(engines.peers.gguf(model, format)), *held])
                for cell in cells:
                    speed = Speed(model, format, cell, CELLS[cell].shrunk(args.shrink), *sizes, settings=used)
                    recorder.run.speeds.append(speed)
                    compare_cell(workers, recorder, speed, args.rounds)
                    recorder.run.limits.append(measure_limits(engines.threads))
                    recorder.save()

    if short_cells := [cell for cell in args.cells if cell != "long"]:
        compare_cells(short_cells, {name: {} for name in formats})
    if "long" in args.cells:
        best = {
            name: best_for_long_context(engines, name, model, formats[name], args.shrink) for name in formats
        }
        compare_cells(["long"], best)


def compare_cell(workers: dict[str, Worker | IkLlama], recorder: Recorder, speed: Speed, rounds: int) -> None:
    workload, vocab_size = speed.workload, speed.shape.vocab_size
    # Where only the steps are timed, the warm-up leaves the context in each engine's cache.
    keeps_context = workload.counted == "steps"
    warm_up = workload if keeps_context else Workload(workload.requests, 64 // workload.requests, 2, "output")
    prompts = warm_up.fresh_prompts(vocab_size)
    for worker in workers.values():
        if isinstance(worker, Worker):  # The other warms itself up in each call.
            worker.generate(prompts, 2)

    for order in rotations(list(workers), rounds):
        if not keeps_context:
            prompts = workload.fresh_prompts(vocab_size)
        for name in order:
            time.sleep(SETTLE_SECONDS)
            timing = workers[name].generate(prompts, workload.new_tokens)
            rate = workload.tokens_per_second(timing)
            speed.rounds.setdefault(name, []).append(round(rate, 3))
            if name == "tailrace" and keeps_context:
                speed.read_bytes_per_s.append(measure_limits(recorder.run.setting.threads).read_bytes_per_s)
            recorder.save()
            label = f"{speed.model} {speed.format} {speed.cell} {name}"
            print(f"{label:40} {rate:8.1f} tokens/s {timing.last_seconds:7.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
