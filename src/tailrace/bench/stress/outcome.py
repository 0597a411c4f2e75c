"""All that a run found. It is the JSON report."""

from typing import Literal

import msgspec

from tailrace.bench.stress.figures import Figures
from tailrace.bench.stress.options import Mix
from tailrace.bench.stress.watch import Reading

CHECKS = ("stages", "errors", "health", "probes", "memory", "kv_blocks", "accuracy")


class Check(msgspec.Struct, frozen=True):
    result: Literal["passed", "failed", "not checked"]
    detail: str


class Outcome(msgspec.Struct, kw_only=True):
    version: str
    model: str
    load: str
    mix: Mix
    passed: bool = False
    checks: dict[str, Check] = msgspec.field(
        default_factory=lambda: dict.fromkeys(CHECKS, Check("not checked", "The run ended first."))
    )
    sweep: list[Figures] = []
    knee: int | None = None
    soak: Figures | None = None
    readings: list[Reading] = []

    @property
    def rounds(self) -> list[Figures]:
        return [*self.sweep, *filter(None, [self.soak])]

    def judge(self, name: str, faults: list[str], otherwise: str) -> None:
        self.checks[name] = Check("failed", " ".join(faults)) if faults else Check("passed", otherwise)

    def skip(self, name: str, reason: str) -> None:
        self.checks[name] = Check("not checked", reason)
