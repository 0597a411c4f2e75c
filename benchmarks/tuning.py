"""Finds each peer's best settings for a long context, where its defaults may not be the fastest."""

import statistics
import sys
from contextlib import ExitStack
from typing import Any

from benchmarks.engines import Engines
from benchmarks.models import Shape
from benchmarks.workloads import Workload, rotations

CANDIDATES: dict[str, list[dict[str, Any]]] = {
    "llama.cpp": [{"flash_attention": True}, {"flash_attention": False}],
    "openvino": [{"KV_CACHE_PRECISION": "u8"}, {"KV_CACHE_PRECISION": "f16"}],
}
TRIAL = Workload(1, 1024, 9, "steps")
TRIAL_ROUNDS = 7


def best_for_long_context(
    engines: Engines, engine: str, model: str, formats: list[str], shrink: int
) -> dict[str, Any]:
    """The settings concern attention alone, so one trial on the lightest weights serves all formats."""
    if engine not in CANDIDATES:
        return {}
    format = min(formats, key=lambda each: engines.peers.gguf(model, each).stat().st_size)
    candidates, trial = CANDIDATES[engine], TRIAL.shrunk(shrink)
    prompts = trial.fresh_prompts(Shape.of(model).vocab_size)
    rates: list[list[float]] = [[] for _ in candidates]
    with ExitStack() as stack:
        workers = [stack.enter_context(engines.start(engine, model, format, **each)) for each in candidates]
        for order in rotations(range(len(workers)), TRIAL_ROUNDS):
            for index in order:
                rates[index].append(
                    trial.tokens_per_second(workers[index].generate(prompts, trial.new_tokens))
                )
    medians = [statistics.median(each) for each in rates]
    for settings, rate in zip(candidates, medians, strict=True):
        print(f"{model} {format} trial {engine} {settings}: {rate:.1f} tokens/s", file=sys.stderr)
    return candidates[medians.index(max(medians))]
