"""From what a run saw to the result of each check, and the JSON report that holds them."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import msgspec

from tailrace.bench.options import Mix
from tailrace.bench.stress.own_load import Figures, Tally
from tailrace.bench.stress.tools import Score, losses
from tailrace.bench.stress.watch import Probes, Reading
from tailrace.bench.tables import printable
from tailrace.host import format_bytes

_MOST_FAULTS_SHOWN = 3
_LEAST_READINGS = 8
_FULL = 0.99
# Enough for the connections of our own polls.
_ALWAYS_RESERVED_BYTES = 2**20

CHECKS = ("stages", "errors", "health", "probes", "memory", "kv_blocks", "overload", "accuracy")


class Check(msgspec.Struct, frozen=True):
    result: Literal["passed", "failed", "not checked"]
    detail: str


NOT_REACHED = Check("not checked", "The run ended first.")


def of_errors(rounds: Sequence[Figures], readings: Sequence[Reading], *, is_whole: bool) -> Check:
    errors = sum((Counter(each.errors) for each in rounds), Counter[str]())
    # aiperf takes an error within a stream for a success, so the server's own count is asked too.
    counts = [each.failed_requests for each in readings if each.failed_requests is not None]
    if counts and (unseen := int(counts[-1] - counts[0]) - errors.total()) > 0:
        errors["The server counted a request as failed."] = unseen
    if errors:
        return _failed(errors)
    answered = sum(each.answered for each in rounds)
    return Check("passed", f"None, in {answered} answered requests.") if is_whole else NOT_REACHED


def of_health(seconds: Sequence[float]) -> Check:
    if not seconds:
        return NOT_REACHED
    return Check("passed", f"{len(seconds)} polls; the slowest took {1000 * max(seconds):.0f} ms.")


def of_probes(probes: Probes) -> Check:
    if probes.faults:
        return _failed(Counter(probes.faults))
    return Check("passed", f"All {probes.asked} had the idle answer's bits.") if probes.asked else NOT_REACHED


def of_memory(soak: Sequence[Reading], most_percent: float) -> Check:
    if not any(each.memory_bytes for each in soak):
        return Check("not checked", "The server does not report process_resident_memory_bytes.")
    if (growth := memory_growth(soak)) is None:
        return Check("not checked", "The prefix cache was not full for long enough. Raise --duration.")
    detail = f"It changed by {growth:+.2%} once the prefix cache was full. The limit is {most_percent:g}%."
    return Check("failed" if 100 * growth > most_percent else "passed", detail)


def of_blocks(before: Reading, idle: Reading) -> Check:
    if before.blocks_in_use is None or idle.blocks_in_use is None:
        return Check("not checked", "The server does not report them as Tailrace does.")
    if (leaked := idle.blocks_in_use - before.blocks_in_use) > 0:
        return Check("failed", f"{leaked:.0f} are held, with no request open.")
    return Check("passed", "All came back.")


def of_overload(tallies: dict[str, Tally], readings: Sequence[Reading]) -> Check:
    """`readings` run from before the overload until the server is idle again."""
    errors = {
        f"{name}: {error}": count for name, each in tallies.items() for error, count in each.errors.items()
    }
    if errors:
        return _failed(Counter(errors))
    if (
        kept := (readings[-1].reserved_bytes or 0) - (readings[0].reserved_bytes or 0)
    ) > _ALWAYS_RESERVED_BYTES:
        return Check(
            "failed", f"{format_bytes(int(kept))} more are reserved than before, with no request open."
        )
    answered, refused = (
        sum(getattr(each, name) for each in tallies.values()) for name in ("answered", "refused")
    )
    peak = max(int(each.memory_bytes or 0) for each in readings)
    return Check(
        "passed", f"{answered} answered and {refused} refused; memory peaked at {format_bytes(peak)}."
    )


def of_accuracy(before: dict[str, Score], after: dict[str, Score]) -> Check:
    if lost := losses(before, after):
        return Check("failed", " ".join(lost))
    pairs = (f"{name} {first.value:.4g}, then {after[name].value:.4g}" for name, first in before.items())
    return Check("passed", "; ".join(pairs) + ".")


def _failed(faults: Counter[str]) -> Check:
    commonest = faults.most_common(_MOST_FAULTS_SHOWN)
    return Check("failed", " ".join(f"{count} times: {printable(fault)}" for fault, count in commonest))


def memory_growth(soak: Sequence[Reading]) -> float | None:
    """From the first quarter to the last of the time in which the prefix cache was full.

    None if that was under a third of the soak: until then, a pool in host memory grows by design.
    """
    readings = [each for each in soak if each.memory_bytes]
    cached = [each.blocks_cached or 0 for each in readings]
    held = [(each.blocks_cached or 0) + (each.blocks_in_use or 0) for each in readings]
    # The cache is full at its own cap, or when the pool is.
    full = readings[min(_first_near_peak(cached), _first_near_peak(held)) :]
    if len(full) < max(_LEAST_READINGS, len(readings) / 3):
        return None
    sizes = [each.memory_bytes or 0 for each in full]
    quarter = len(sizes) // 4
    return statistics.median(sizes[-quarter:]) / statistics.median(sizes[:quarter]) - 1


def _first_near_peak(values: Sequence[float]) -> int:
    least = _FULL * max(values, default=0)
    return next((place for place, value in enumerate(values) if value >= least), 0)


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
