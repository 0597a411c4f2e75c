"""An outcome as rows of text, for the terminal and for the page."""

from tailrace.bench.stress.figures import Figures, Percentiles
from tailrace.bench.stress.outcome import Outcome

ROUND_HEADERS = (
    *("Round", "Clients", "Tokens/s", "Answered", "Refused", "Left", "Errors"),
    *("Latency, ms", "First token, ms", "Later token, ms"),
)
TIMES_NOTE = "Times are the median / the 99th percentile."


def verdict(outcome: Outcome) -> str:
    if outcome.passed:
        return "Passed"
    return "Failed: " + ", ".join(name for name, check in outcome.checks.items() if check.result == "failed")


def round_rows(outcome: Outcome) -> list[list[str]]:
    return [
        _row(each, is_knee=each is not outcome.soak and each.concurrency == outcome.knee)
        for each in outcome.rounds
    ]


def _row(figures: Figures, *, is_knee: bool) -> list[str]:
    counts = figures.answered, figures.refused, figures.disconnected, sum(figures.errors.values())
    return [
        figures.name.partition(" ")[0] + " (knee)" * is_knee,
        str(figures.concurrency),
        f"{figures.tokens_per_second:,.1f}",
        *(f"{count:,}" for count in counts),
        *map(_times, (figures.latency_ms, figures.first_token_ms, figures.later_token_ms)),
    ]


def _times(ranks: Percentiles) -> str:
    digits = int(ranks is not None and ranks["p50"] < 100)
    return "-" if ranks is None else f"{ranks['p50']:,.{digits}f} / {ranks['p99']:,.{digits}f}"
