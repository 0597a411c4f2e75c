"""One model's counters and latency histograms, as plain numbers that are cheap to update."""

from bisect import bisect_left

from tailrace.engine import EngineStats

_BOUNDS_IN_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.4, 0.6),
    *(1.0, 1.5, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0),
)


class Histogram:
    bounds = _BOUNDS_IN_SECONDS

    def __init__(self) -> None:
        self.counts = [0] * (len(self.bounds) + 1)
        """The count in each bucket, not cumulative. The last bucket is +Inf."""
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.total += seconds


class Metrics:
    """Everything but `rejected` counts sequences: a request has one for each choice of each prompt."""

    def __init__(self, block_count: int) -> None:
        self.engine = EngineStats(blocks_total=block_count)
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generated_tokens = 0
        self.rejected = 0
        self.finished = dict.fromkeys(("stop", "length", "cancelled", "error"), 0)
        self.transfers = dict.fromkeys(("done", "recomputed"), 0)
        """Prompts whose KV cache was requested from a context server, by outcome."""
        self.sent_bytes = self.received_bytes = 0
        self.first_token = Histogram()
        self.inter_token = Histogram()
        self.request = Histogram()
