"""Starts each engine's worker on a model in a format, and talks to it."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.ik_llama import IkLlama
from benchmarks.models import CHECKPOINTS, LOADED_FORMATS
from benchmarks.peers import NO_TELEMETRY, OPENVINO_FORMATS, Peers
from benchmarks.workers.protocol import Timing

REPOSITORY = Path(__file__).resolve().parent.parent
OURS = ("tailrace", "tailrace-int8-kv")
PEERS = ("llama.cpp", "ik_llama.cpp", "openvino")
WORKER_PEERS = ("llama.cpp", "openvino")


class Worker:
    def __init__(
        self, python: str | Path, module: str, settings: dict[str, Any], log: Path, **variables: str
    ) -> None:
        self._log = log
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [python, "-m", f"benchmarks.workers.{module}", json.dumps(settings)],
                cwd=REPOSITORY,
                # numpy's BLAS is unused, and its threads would only get in the way.
                env={**os.environ, **NO_TELEMETRY, "OPENBLAS_NUM_THREADS": "1", **variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def version(self) -> str:
        return str(self._call("version"))

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        timing = Timing(*self._call("generate", prompts, new_tokens))
        if timing.last_tokens != len(prompts) * new_tokens:
            raise RuntimeError(f"Asked for {len(prompts)} x {new_tokens} tokens, got {timing.last_tokens}")
        return timing

    def step_bytes(self) -> int:
        """What a step of one token reads. Only Tailrace answers."""
        return int(self._call("step_bytes"))

    def save_logits(self, ids: list[int], path: Path) -> None:
        self._call("save_logits", ids, str(path))

    def _call(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        last_lines = "\n".join(self._log.read_text(errors="replace").splitlines()[-5:])
        raise SystemExit(f"A worker stopped. The end of {self._log}:\n{last_lines}")


@dataclass(frozen=True)
class Engines:
    peers: Peers
    threads: int
    safetensors: bool = False
    """Whether Tailrace loads the hub's checkpoint instead of the GGUF file."""
    ik_llama: Path | None = None
    """The folder of its programs. Without one, that peer is left out."""

    def supports(self, engine: str, format: str) -> bool:
        if engine == "openvino":
            return format in OPENVINO_FORMATS
        if engine == "ik_llama.cpp":
            return self.ik_llama is not None
        return not (engine in OURS and self.safetensors) or format in LOADED_FORMATS

    def formats_of(self, engine: str, formats: list[str]) -> list[str]:
        return [format for format in formats if self.supports(engine, format)]

    def tailrace_options(self, model: str, format: str) -> dict[str, Any]:
        if not self.safetensors:
            return {"model": str(self.peers.gguf(model, format)), "threads": self.threads}
        quantization = {} if format == "bf16" else {"quantization": format}
        return {"model": CHECKPOINTS[model], "threads": self.threads, **quantization}

    def start_timed(self, engine: str, model: str, format: str, **settings: Any) -> Worker | IkLlama:
        """Unlike `start`, it takes the peer that gives no logits too."""
        if engine == "ik_llama.cpp" and self.ik_llama:
            return IkLlama(self.ik_llama, self.peers.gguf(model, format), self.threads)
        return self.start(engine, model, format, **settings)

    def start(self, engine: str, model: str, format: str, **settings: Any) -> Worker:
        peers, log = self.peers, self.peers.log(engine)
        if engine in OURS:
            if engine == "tailrace-int8-kv":
                settings["kv_cache_config"] = {"dtype": "int8"}
            return Worker(
                sys.executable, "tailrace_worker", self.tailrace_options(model, format) | settings, log
            )
        settings["threads"] = self.threads
        if engine == "llama.cpp":
            return self.start_llama(peers.gguf(model, format), **settings)
        isa_cap = {"ONEDNN_MAX_CPU_ISA": "AVX2"} if peers.isa == "avx2" else {}
        settings["model"] = str(peers.openvino_model(model, format))
        return Worker(peers.openvino_python(), "openvino_worker", settings, log, **isa_cap)

    def start_llama(self, file: Path, **settings: Any) -> Worker:
        peers = self.peers
        return Worker(
            sys.executable,
            "llama_worker",
            {"model": str(file), **settings},
            peers.log("llama.cpp"),
            PYTHONPATH=f"{peers.llama_package()}{os.pathsep}{peers.llama_helpers()}",
            LLAMA_CPP_LIB_PATH=str(peers.llama_binaries()),
        )
