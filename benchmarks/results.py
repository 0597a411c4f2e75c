"""The results file: a list of runs, each with its hardware and versions."""

import datetime
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.engines import REPOSITORY
from benchmarks.limits import Limits
from benchmarks.models import Shape
from benchmarks.workloads import Workload

NOTABLE_FEATURES = (
    "avx2",
    "avx_vnni",
    "avx512f",
    "avx512_vnni",
    "avx512_bf16",
    "amx_int8",
    "asimddp",
    "i8mm",
)


class Setting(msgspec.Struct, frozen=True):
    """Results are comparable only within one of these."""

    processor: str
    cpus: int
    threads: int
    isa: str

    def describe(self) -> str:
        forced = "" if self.isa == "native" else f", held to {self.isa.upper()}"
        return f"{self.threads} threads of {self.processor}{forced}"


class Speed(msgspec.Struct):
    model: str
    format: str
    cell: str
    workload: Workload
    shape: Shape
    weight_bytes: int
    """The file's, or Tailrace's where it holds them in fewer bytes, so that no share is overstated."""
    rounds: dict[str, list[float]] = {}
    """Tokens per second by engine. Those at the same index were measured back to back."""
    settings: dict[str, dict[str, Any]] = {}
    """By engine: what a trial chose in place of its worker's defaults."""
    read_bytes_per_s: list[float] = []
    """In a decode cell, the best of a plain read loop right after each of Tailrace's rounds."""


class Accuracy(msgspec.Struct):
    model: str
    format: str
    engine: str
    tokens: int
    mean_kl: float
    standard_error: float


class Run(msgspec.Struct):
    date: str
    setting: Setting
    commit: str
    python: str
    tailrace_weights: str
    versions: dict[str, str] = {}
    limits: list[Limits] = []
    speeds: list[Speed] = []
    accuracies: list[Accuracy] = []
    other: list[dict[str, Any]] = []
    """Measurements of serving and footprint."""


def read_runs(path: Path) -> list[Run]:
    return msgspec.json.decode(path.read_bytes(), type=list[Run])


class Recorder:
    """Adds one run to a file, which may hold earlier ones."""

    def __init__(self, path: Path, threads: int, isa: str, safetensors: bool) -> None:
        self.path = path
        self.run = Run(
            date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            setting=Setting(_processor(), len(os.sched_getaffinity(0)), threads, isa),
            commit=_commit(),
            python=platform.python_version(),
            tailrace_weights="safetensors" if safetensors else "GGUF",
        )
        self.runs = [*(read_runs(path) if path.exists() else []), self.run]

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self.runs), indent=1) + b"\n")
        draft.replace(self.path)

    def add(self, **measurement: Any) -> None:
        self.run.other.append(measurement)
        self.save()


def _processor() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    flags = info.get("flags", info.get("Features", "")).split()
    details = [f"{key.removeprefix('cpu ')} {info[key]}" for key in ("cpu family", "model") if key in info]
    details += [feature for feature in NOTABLE_FEATURES if feature in flags]
    return f"{info.get('model name', platform.machine())} ({', '.join(details)})"


def _commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(command, cwd=REPOSITORY, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
