"""Slices of the large families against the machine's limits, and some of them beside llama.cpp."""

import argparse
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks import options, slices
from benchmarks.compare import SETTLE_SECONDS
from benchmarks.engines import Engines, Worker
from benchmarks.gguf_slices import GGUF_SLICES, file_of
from benchmarks.limits import best_limits
from benchmarks.summary import Spread
from benchmarks.workers.tailrace_worker import Tailrace
from benchmarks.workloads import CELLS
from tailrace.backends import measure_limits
from tailrace.backends.interface import Work

Figures = defaultdict[str, list[float]]


def main() -> None:
    parser = options.make_parser(__doc__)
    configs = slices.SLICES | GGUF_SLICES
    options.add_choices(parser, "--slices", configs)
    options.add_round_flags(parser)
    parser.add_argument("--no_peer", action="store_true", help="leaves llama.cpp out")
    args = parser.parse_args()
    engines, _ = options.begin(args)
    engines.peers.folder.mkdir(parents=True, exist_ok=True)
    for name in args.slices:
        with ExitStack() as stack:
            if name in GGUF_SLICES:
                model = file_of(name, engines.peers)
            else:
                model = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=engines.peers.folder)))
                slices.write(configs[name], model)
            peers = {}
            if (name in GGUF_SLICES or name == "gpt-oss") and not args.no_peer:
                file = model if name in GGUF_SLICES else engines.peers.gguf_of_slice(model)
                for flash in True, False:
                    worker = engines.start_llama(file, threads=args.threads, flash_attention=flash)
                    peers[f"llama.cpp, flash attention {'on' if flash else 'off'}"] = stack.enter_context(
                        worker
                    )
            ours = Tailrace(model=str(model), threads=args.threads, device="cpu", modeling_v2="require")
            stack.callback(ours.close)
            print(name)
            for label, values in measure(ours, peers, configs[name]["vocab_size"], engines, args).items():
                print(f"  {label:64} {Spread.of(values).text()}", flush=True)


def measure(
    ours: Tailrace, peers: dict[str, Worker], vocab_size: int, engines: Engines, args: argparse.Namespace
) -> Figures:
    """The limits are read before and after each of our runs, and the higher counts."""
    figures: Figures = defaultdict(list)
    for engine in ours, *peers.values():
        engine.generate(CELLS["decode"].fresh_prompts(vocab_size), 2)
    for _ in range(args.rounds):
        for cell in "prefill", "decode":
            workload = CELLS[cell].shrunk(args.shrink)
            prompts, prompt_work = workload.fresh_prompts(vocab_size), Work()
            if cell == "decode":
                _, prompt_work = ours.metered(workload.fresh_prompts(vocab_size), 1)
            time.sleep(SETTLE_SECONDS)
            before = measure_limits(engines.threads)
            timing, work = ours.metered(prompts, workload.new_tokens)
            limits, work = best_limits([before, measure_limits(engines.threads)]), work - prompt_work
            rate = workload.tokens_per_second(timing)
            figures[f"{cell}, tokens/s"].append(rate)
            if cell == "decode":
                bytes_per_s = work.bytes_read / (workload.new_tokens - 1) * rate
                figures["decode, GB/s"].append(bytes_per_s / 1e9)
                figures["decode, share of the bandwidth"].append(bytes_per_s / limits.read_bytes_per_s)
            else:
                least = work.float_ops / limits.float_ops_per_s + work.int8_ops / limits.int8_ops_per_s
                figures["prefill, share of the arithmetic"].append(least / timing.last_seconds)
            for name, peer in peers.items():
                time.sleep(SETTLE_SECONDS)
                theirs = workload.tokens_per_second(peer.generate(prompts, workload.new_tokens))
                figures[f"{cell}, tokens/s of {name}"].append(theirs)
                figures[f"{cell}, ratio to {name}"].append(rate / theirs)
    return figures


if __name__ == "__main__":
    main()
