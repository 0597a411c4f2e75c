"""A step on two tensor-parallel ranks with a core each, beside one process on one core and on two."""

import argparse
import os
import statistics
import time
from contextlib import ExitStack, closing

import numpy as np
import psutil

from benchmarks.models import MODELS
from benchmarks.summary import Spread
from tailrace.backends import load_backend, open_checkpoint
from tailrace.backends.interface import Backend, NewSequence, Sampling, Step
from tailrace.config import LlmArgs

CONTEXT = 32
CELLS = {"decode, 1 stream": (1, 1), "decode, 16 streams": (16, 1), "prefill of 128": (1, 128)}
SIDES = {
    "1 core": {"threads": 1},
    "2 threads": {"threads": 2},
    "2 ranks": {"threads": 1, "tensor_parallel_size": 2},
}


def steps_of(streams: int, tokens: int, backend: Backend) -> tuple[Step, Step]:
    """One that fills the context, and one after it that can be run again and again."""
    slots, blocks = list(range(streams)), -(-(CONTEXT + tokens + 1) // backend.info.block_size)
    ids = (
        np.random.default_rng(0).integers(backend.info.vocab_size, size=(streams, CONTEXT + tokens)).tolist()
    )
    filling = Step(
        [NewSequence(slot, ids[slot], CONTEXT + tokens, Sampling()) for slot in slots],
        [(0, slot, 0, list(range(slot * blocks, (slot + 1) * blocks))) for slot in slots],
        *(slots, [0] * streams, [CONTEXT] * streams),
    )
    return filling, Step(slots=slots, starts=[CONTEXT] * streams, counts=[tokens] * streams, sampled=slots)


def milliseconds(backend: Backend, step: Step) -> float:
    began = time.perf_counter()
    backend.submit(step)
    backend.collect()
    return 1000 * (time.perf_counter() - began)


def pin(process: psutil.Process, cores: list[int]) -> None:
    for thread in process.threads():
        os.sched_setaffinity(thread.id, cores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS["1.7B"])
    parser.add_argument("--quantization", choices=["q8_0", "q4_0"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--steps", type=int, default=8, help="of each decode cell in a round; prefill takes one"
    )
    options = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2:
        raise SystemExit("It needs two cores.")
    pin(psutil.Process(), cores)
    common = {
        "model": options.model,
        "quantization": options.quantization,
        "device": "cpu",
        "max_seq_len": 256,
    }
    with ExitStack() as stack:
        backends = {}
        for side, own in SIDES.items():
            args = LlmArgs.parse(common | own)
            backends[side] = stack.enter_context(closing(load_backend(open_checkpoint(args), args)))
        # gloo's threads too, so that the exchanges get no core of their own.
        for rank, core in zip(psutil.Process().children(), cores, strict=True):
            pin(rank, [core])
        print("| ms a step |", " | ".join(SIDES), "| 2 ranks less 2 threads | Speed of 2 ranks over 1 core |")
        print("|---" * (len(SIDES) + 3) + "|")
        for cell, (streams, tokens) in CELLS.items():
            filling, step = steps_of(streams, tokens, backends["1 core"])
            times: dict[str, list[float]] = {side: [] for side in SIDES}
            for backend in backends.values():
                milliseconds(backend, filling)
                milliseconds(backend, step)
            for turn in range(options.rounds):
                for side in list(SIDES)[:: -1 if turn % 2 else 1]:
                    repeats = range(options.steps if tokens == 1 else 1)
                    times[side].append(statistics.median(milliseconds(backends[side], step) for _ in repeats))
            one, threads, ranks = times.values()
            spreads = [*map(Spread.of, times.values()), Spread.of(np.subtract(ranks, threads).tolist())]
            texts = [*(each.text(1) for each in spreads), Spread.of_ratios(one, ranks).text(2, "×")]
            print(f"| {cell} |", " | ".join(texts), "|", flush=True)


if __name__ == "__main__":
    main()
