"""What a round of load measured, whichever generator made it, and where the knee is."""

from collections.abc import Sequence

import msgspec

RANKS = ("p50", "p90", "p99")

Percentiles = dict[str, float] | None
"""Milliseconds by rank, or None with nothing to rank."""


class Figures(msgspec.Struct, kw_only=True, frozen=True):
    name: str
    concurrency: int
    seconds: float
    answered: int
    refused: int
    """Told to come back later, which is no fault."""
    disconnected: int
    errors: dict[str, int]
    tokens_per_second: float
    """Of output, in the answered requests."""
    latency_ms: Percentiles
    first_token_ms: Percentiles
    later_token_ms: Percentiles


def knee_of(sweep: Sequence[Figures]) -> Figures:
    """As TensorRT-LLM's stress test: of the levels in the upper half of the range, the fifth from last."""
    rates = [level.tokens_per_second for level in sweep]
    upper = [level for level in sweep if level.tokens_per_second > (min(rates) + max(rates)) / 2]
    return (upper or sweep)[-5:][0]
