"""The settings of a run. The command line imports this, so it stays light."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from tailrace.option_groups import Options


class SamplerOptions(Options, kw_only=True, frozen=True):
    """The keys of `--sampler_options`. The engine or the server checks their ranges."""

    n: Literal[1] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    use_beam_search: bool | None = None
    best_of: int | None = None
    length_penalty: float | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}


class Load(msgspec.Struct, kw_only=True, frozen=True):
    """When requests start. By default, all at once."""

    concurrency: int | None = None
    request_rate: float | None = None
    """Poisson arrivals, per second."""
    seed: int = 0
    duration: float | None = None
    """Seconds after which no more are started."""


class Run(msgspec.Struct, kw_only=True, frozen=True):
    model: str
    dataset: Path | None
    """None is standard input."""
    num_requests: int | None
    warmup: int
    load: Load
    streaming: bool
    sampler: SamplerOptions
    report_json: Path | None = None
    output_json: Path | None = None
    request_json: Path | None = None
    iteration_log: Path | None = None

    @property
    def times_tokens(self) -> bool:
        """A search gives all of its tokens at the end."""
        return self.streaming and not self.sampler.use_beam_search


class Server(msgspec.Struct, kw_only=True, frozen=True):
    """An OpenAI-compatible server, and how to ask it."""

    url: str
    model: str
    api_key: str | None = None
    endpoint: Literal["completions", "chat"] = "completions"
    send_text: bool = False
    extra_body: dict[str, Any] = {}
    """Replaces fields of each request. None removes one."""
    timeout: float = 3600.0


class StepShape(msgspec.Struct, kw_only=True, frozen=True):
    batch: int
    new_tokens: int
    context: int
    """Tokens that each sequence already has in the KV cache."""
