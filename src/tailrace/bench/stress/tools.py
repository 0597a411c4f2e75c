"""The outside programs of a stress run: aiperf for load, and lm-eval for accuracy."""

import json
import math
import shlex
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tailrace.bench.errors import StageError
from tailrace.bench.options import Round, Stress
from tailrace.bench.stress.deployment import Deployment, run_tool
from tailrace.bench.stress.own_load import RANKS, Figures, Percentiles
from tailrace.conversion import convert

# It repeats its prompts once it has sent this many, and they then come from the prefix cache.
_SOAK_PROMPTS = 4096
_KEY_VARIABLE = "TAILRACE_AIPERF_KEY"

MOST_LOSS = 0.05

_REQUESTS_AT_ONCE = 32


class _Details(msgspec.Struct):
    message: str = ""
    code: int | None = None


class _Error(msgspec.Struct):
    error_details: _Details
    count: int


class _Export(msgspec.Struct):
    """A metric with nothing to count is left out."""

    error_summary: list[_Error] = []
    request_count: dict[str, Any] = {}
    benchmark_duration: dict[str, Any] = {}
    output_token_throughput: dict[str, Any] = {}
    request_latency: dict[str, Any] = {}
    time_to_first_token: dict[str, Any] = {}
    inter_token_latency: dict[str, Any] = {}


class _ServerMetrics(msgspec.Struct):
    metrics: dict[str, Any] = {}


class AiperfLoad:
    def __init__(
        self, program: str, options: Stress, deployment: Deployment, tokenizer: Path, folder: Path
    ) -> None:
        self._options, self._folder, mix = options, folder, options.mix
        self._deployment = deployment
        self._command: list[object] = [
            program,
            "profile",
            "--model",
            deployment.model,
            "--url",
            deployment.root,
        ]
        self._command += ["--endpoint-type", "completions", "--streaming", "--tokenizer", tokenizer]
        self._command += ["--isl", mix.input_mean, "--isl-stddev", mix.input_stdev]
        self._command += ["--osl", mix.output_mean, "--osl-stddev", mix.output_stdev]
        self._command += ["--extra-inputs", "ignore_eos:true", "--use-server-token-count", "--ui", "none"]
        self._command += ["--no-gpu-telemetry"]  # Or it looks for exporters on other ports.
        self._command += ["--no-server-metrics"] * options.no_server_metrics
        # Offline, it takes a tokenizer's folder for a hub name. With a folder it asks the hub nothing.
        self._env = {"HF_HUB_OFFLINE": "", "TRANSFORMERS_OFFLINE": ""}
        self._env |= {_KEY_VARIABLE: deployment.api_key} if deployment.api_key else {}

    async def run(self, round: Round, _advance: Callable[[], None]) -> Figures:
        folder = self._folder / round.name.replace(" ", "_")
        seed = zlib.crc32(f"{self._options.mix.seed} {round.name}".encode())
        command = [*self._command, "--concurrency", round.concurrency, "--artifact-dir", folder]
        command += ["--random-seed", seed, "--num-dataset-entries", round.requests or _SOAK_PROMPTS]
        if round.requests:
            command += ["--request-count", round.requests]
        else:
            command += ["--benchmark-duration", round.seconds]
            command += ["--benchmark-grace-period", self._options.stage_timeout]
        if _KEY_VARIABLE in self._env:
            (config := self._folder / f"{folder.name}.yaml").write_bytes(_key_config(self._deployment, round))
            command += ["--config", config]
        await run_tool(command, folder, self._env)
        export = _read(folder / "profile_export_aiperf.json", _Export)
        if not self._options.no_server_metrics:
            path = folder / "server_metrics_export.json"
            if not (path.exists() and _read(path, _ServerMetrics).metrics):
                raise StageError(
                    "aiperf got no server metrics. To run without them, give --no_server_metrics."
                )
        errors, refused = Counter[str](), 0
        for each in export.error_summary:
            if each.error_details.code == 429:
                refused += each.count
            else:
                errors[f"aiperf: {each.error_details.code or ''} {each.error_details.message:.300}"] += (
                    each.count
                )
        return Figures(
            name=round.name,
            concurrency=round.concurrency,
            seconds=export.benchmark_duration.get("avg", 0),
            answered=int(export.request_count.get("avg", 0)),
            refused=refused,
            disconnected=0,
            errors=dict(errors.most_common()),
            tokens_per_second=export.output_token_throughput.get("avg", 0),
            latency_ms=_ranked(export.request_latency),
            first_token_ms=_ranked(export.time_to_first_token),
            later_token_ms=_ranked(export.inter_token_latency),
        )


def _key_config(deployment: Deployment, round: Round) -> bytes:
    """Takes the key from the environment, since `ps` shows a flag. The rest is the least that a file needs.

    The key is in a header because aiperf would turn an `api_key` of digits into a number.
    """
    end = {"requests": round.requests} if round.requests else {"duration": round.seconds}
    benchmark = {
        "models": [deployment.model],
        "endpoint": {"urls": [deployment.root], "headers": {"Authorization": f"Bearer ${{{_KEY_VARIABLE}}}"}},
        "datasets": [{"name": "main", "type": "synthetic"}],
        "phases": [{"name": "profiling", "type": "concurrency", "concurrency": round.concurrency, **end}],
    }
    return msgspec.json.encode({"benchmark": benchmark})


def _read(path: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.MsgspecError) as error:
        raise StageError(f"aiperf's {path.name} cannot be read: {error}.") from None


def _ranked(metric: dict[str, Any]) -> Percentiles:
    return {rank: metric[rank] for rank in RANKS} if metric.keys() >= set(RANKS) else None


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
