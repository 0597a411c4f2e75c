"""ik_llama.cpp, timed by its own benchmark programs, which make up their own random tokens."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.workers.protocol import Timing


@dataclass(frozen=True)
class IkLlama:
    """Each call loads the model anew, outside the timed span."""

    programs: Path
    model: Path
    threads: int

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """No process outlives a call."""

    def version(self) -> str:
        return str(self._bench("-p", "1", "-n", "0", "-r", "1")["build_commit"])

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        """The faster of two runs, since run-time repacking helps some formats and slows others."""
        timings = (self._time(len(prompts), len(prompts[0]), new_tokens, each) for each in (True, False))
        return min(timings, key=lambda timing: timing.last_seconds)

    def _time(self, count: int, length: int, new_tokens: int, repacks: bool) -> Timing:
        steps = new_tokens - 1
        if count == 1:
            # With steps, only they are timed.
            test = ("-p", "0", "-gp", f"{length},{steps}") if steps else ("-p", str(length))
            # Its own warm-up is one token, so a short prompt runs twice, to leave page faults out.
            flags = "-rtr", str(int(repacks)), "-r", str(1 + (length <= 512 and not steps)), "-n", "0"
            seconds = self._bench(*flags, *test)["samples_ns"][-1] / 1e9
            return Timing(0 if steps else seconds, 1, seconds, new_tokens)
        # The first row, of one token for each sequence, is a warm-up.
        sizes = "-npp", f"1,{length}", "-ntg", str(steps), "-npl", str(count)
        context = str(count * (length + new_tokens))
        lines = self._run(
            "llama-batched-bench", *["-rtr"] * repacks, "-c", context, *sizes
        ).stderr.splitlines()
        row = [line for line in lines if line.startswith("|")][-1].strip("|").split("|")
        if int(row[0]) != length:
            raise RuntimeError("llama-batched-bench left out the timed run")
        return Timing(float(row[4]), count, float(row[8]), count * new_tokens)

    def _bench(self, *flags: str) -> dict[str, Any]:
        output = self._run("llama-bench", "-o", "json", *flags).stdout
        return dict(json.loads(output)[0])

    def _run(self, program: str, *flags: str) -> subprocess.CompletedProcess[str]:
        path = self.programs.resolve() / program
        command = [str(path), "-m", str(self.model), "-t", str(self.threads), *flags]
        with tempfile.TemporaryDirectory() as folder:  # It writes a log where it runs.
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise SystemExit(f"{program} failed:\n{result.stderr[-2000:]}")
        return result
