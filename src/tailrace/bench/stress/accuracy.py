"""An lm-eval task, through the server."""

import json
import math
import shlex
from pathlib import Path
from typing import Any

import msgspec

from tailrace.bench.errors import StageError
from tailrace.bench.stress.children import run_tool
from tailrace.bench.stress.deployment import Deployment
from tailrace.bench.stress.options import Stress
from tailrace.conversion import convert

MOST_LOSS = 0.05

_REQUESTS_AT_ONCE = 32


class Score(msgspec.Struct, frozen=True):
    value: float
    higher_is_better: bool


class _Results(msgspec.Struct):
    results: dict[str, dict[str, Any]]
    higher_is_better: dict[str, dict[str, bool | None]] = {}


async def scores_of(
    program: str, options: Stress, deployment: Deployment, tokenizer: Path, folder: Path
) -> dict[str, Score]:
    """By task, metric and filter."""
    client = {
        "model": deployment.model,
        "base_url": f"{deployment.root}/v1/completions",
        "tokenizer_backend": "huggingface",
        "tokenizer": str(tokenizer),
        "num_concurrent": _REQUESTS_AT_ONCE,
        "timeout": int(options.stage_timeout) + 1,
    }
    command = [program, "--model", "local-completions", "--model_args", msgspec.json.encode(client).decode()]
    command += ["--tasks", str(options.lm_eval_task), "--output_path", str(folder)]
    # Always set, or the user's own key for OpenAI would be sent.
    key = {"OPENAI_API_KEY": deployment.api_key or "none"}
    await run_tool([*command, *shlex.split(options.lm_eval_args or "")], folder, key)
    scores = {}
    for path in folder.rglob("results*.json"):
        found = convert(json.loads(path.read_bytes()), _Results)  # It may hold NaN.
        for task, metrics in found.results.items():
            for name, value in metrics.items():
                is_higher_better = found.higher_is_better.get(task, {}).get(name.partition(",")[0])
                if is_higher_better is not None and isinstance(value, int | float):
                    scores[f"{task} {name.removesuffix(',none')}"] = Score(value, is_higher_better)
    if not scores:
        raise StageError("lm_eval wrote no scores.")
    return scores


def losses(before: dict[str, Score], after: dict[str, Score]) -> list[str]:
    found = []
    for name, first in before.items():
        last = after[name].value if name in after else math.nan
        loss = first.value - last if first.higher_is_better else last - first.value
        if not loss <= MOST_LOSS * abs(first.value):
            found.append(f"{name} went from {first.value:.4g} to {last:.4g}.")
    return found
