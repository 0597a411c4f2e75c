"""The flags that the commands share."""

import argparse
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.engines import Engines
from benchmarks.peers import LLAMA_ISA_OPTIONS, Peers
from benchmarks.results import Recorder


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--work_dir", type=Path, default="~/.cache/tailrace-benchmarks", help="for peers, models and logs")
    add("--results", type=Path, help="the JSON file to add to, if not results.json in the work folder")
    add("--threads", type=count, default=2, help="for every engine")
    add("--isa", choices=LLAMA_ISA_OPTIONS, default="native", help="holds every engine to this")
    add("--ik_llama", type=Path, help="a folder with ik_llama.cpp's llama-bench and llama-batched-bench")
    add("--safetensors", action="store_true", help="Tailrace loads the hub's checkpoint, not the GGUF file")
    return parser


def add_choices(
    parser: argparse.ArgumentParser, flag: str, choices: Iterable[str], default: Sequence[str] | None = None
) -> None:
    choices = list(choices)
    parser.add_argument(flag, nargs="+", choices=choices, default=default or choices, help="one or more")


def add_round_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=count, default=3, help="each engine runs once in each")
    parser.add_argument("--shrink", type=count, default=1, help="divides token counts, for a smoke test")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def results_path(args: argparse.Namespace) -> Path:
    path: Path = args.results or args.work_dir / "results.json"
    return path.expanduser()


def begin(args: argparse.Namespace) -> tuple[Engines, Recorder]:
    # Workers and servers inherit it, and the machine's limits are measured under it.
    os.environ.pop("TAILRACE_ISA", None)
    if args.isa != "native":
        os.environ["TAILRACE_ISA"] = args.isa
    peers = Peers(args.work_dir.expanduser().resolve(), args.isa)
    engines = Engines(peers, args.threads, args.safetensors, args.ik_llama)
    return engines, Recorder(results_path(args), args.threads, args.isa, args.safetensors)
