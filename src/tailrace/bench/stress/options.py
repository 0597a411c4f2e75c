"""The settings of a stress run. The command line imports this, so it stays light."""

from pathlib import Path
from typing import Literal

import msgspec

PROTOCOLS = ("http", "kserve", "smg")


class Mix(msgspec.Struct, kw_only=True, frozen=True):
    """What the requests are like. Each rate is a share of them."""

    input_mean: int = 64
    input_stdev: int = 16
    output_mean: int = 128
    output_stdev: int = 32
    disconnect_rate: float = 0
    grammar_rate: float = 0
    image_rate: float = 0
    protocols: tuple[str, ...] = ("http",)
    seed: int = 0


class Round(msgspec.Struct, frozen=True):
    """So many clients, each with one request at a time, for a number of requests or else of seconds."""

    name: str
    concurrency: int
    requests: int | None = None
    seconds: float | None = None


class Stress(msgspec.Struct, kw_only=True, frozen=True):
    model: str
    serve_flags: tuple[str, ...]
    url: str | None
    grpc_address: str | None
    api_key: str | None
    tokenizer: str | None
    concurrency: tuple[int, ...]
    num_requests: int | None
    duration: float
    overload_duration: float
    mix: Mix
    load: Literal["own", "aiperf"]
    aiperf: str | None
    no_server_metrics: bool
    no_probes: bool
    max_memory_growth: float
    health_timeout: float
    stage_timeout: float
    lm_eval_task: str | None
    lm_eval: str | None
    lm_eval_args: str | None
    report_json: Path | None
    report_html: Path | None

    def sweep(self) -> list[Round]:
        return [
            Round(f"sweep at {level}", level, self.num_requests or max(128, 2 * level))
            for level in self.concurrency
        ]
