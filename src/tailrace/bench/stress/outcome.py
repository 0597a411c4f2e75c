"""All that a run found. It is the JSON report."""

import msgspec

from tailrace.bench.stress.checks import NOT_REACHED, Check
from tailrace.bench.stress.figures import Figures
from tailrace.bench.stress.options import Mix
from tailrace.bench.stress.overload import Tally
from tailrace.bench.stress.watch import Reading

CHECKS = ("stages", "errors", "health", "probes", "memory", "kv_blocks", "overload", "accuracy")


class Outcome(msgspec.Struct, kw_only=True):
    version: str
    model: str
    load: str
    mix: Mix
    passed: bool = False
    checks: dict[str, Check] = msgspec.field(default_factory=lambda: dict.fromkeys(CHECKS, NOT_REACHED))
    sweep: list[Figures] = []
    knee: int | None = None
    soak: Figures | None = None
    overload: dict[str, Tally] = {}
    readings: list[Reading] = []

    @property
    def rounds(self) -> list[Figures]:
        return [*self.sweep, *filter(None, [self.soak])]
