"""Polls a server's health and metrics, and sends probes whose answers must equal the idle server's."""

import asyncio
import itertools
import random
import secrets
import time
from contextlib import suppress
from typing import Any

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from tailrace.bench.errors import RefusedError, RequestFailedError, StageError
from tailrace.bench.stress.http_client import HttpClient, words

POLL_SECONDS = 0.5

_WITHOUT_METRICS = "To run without it, give --no_server_metrics."
_GAUGES = {
    "process_resident_memory_bytes": "memory_bytes",
    "tailrace_request_memory_bytes": "reserved_bytes",
    "tailrace_kv_cache_blocks_in_use": "blocks_in_use",
    "tailrace_kv_cache_blocks_cached": "blocks_cached",
    "tailrace_requests_running": "open_requests",
    "tailrace_requests_waiting": "open_requests",
    "tailrace_requests_finished_total error": "failed_requests",
}

_PAUSE_SECONDS = 2.0
_NEW_TOKENS = 16
# Prompts that fit in one KV block, and prompts that span several.
_PROMPT_WORDS = (5, 70, 150)


class HealthError(StageError):
    pass


class Reading(msgspec.Struct, frozen=True, omit_defaults=True):
    """Each is summed over models and replicas, or is None if the server does not report it."""

    seconds: float
    memory_bytes: float | None = None
    blocks_in_use: float | None = None
    blocks_cached: float | None = None
    open_requests: float | None = None
    failed_requests: float | None = None
    reserved_bytes: float | None = None


class Watch:
    def __init__(self, client: HttpClient, health_timeout: float) -> None:
        self.readings: list[Reading] = []
        self.health_seconds: list[float] = []
        self._client, self._health_timeout = client, health_timeout
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    async def poll_health(self) -> None:
        began = time.perf_counter()
        await self._get("/health", HealthError)
        self.health_seconds.append(time.perf_counter() - began)

    async def read(self) -> Reading:
        text, values = await self._get("/metrics", StageError), dict[str, float]()
        try:
            samples = [
                each for family in text_string_to_metric_families(text.decode()) for each in family.samples
            ]
        except (ValueError, LookupError):
            samples = []
        if not samples:
            raise StageError(f"/metrics is not Prometheus text. {_WITHOUT_METRICS}")
        for each in samples:
            if name := _GAUGES.get(f"{each.name} {each.labels.get('finish_reason', '')}".strip()):
                values[name] = values.get(name, 0) + each.value
        self.readings.append(Reading(self.seconds, **values))
        return self.readings[-1]

    async def _get(self, path: str, kind: type[StageError]) -> bytes:
        try:
            async with asyncio.timeout(self._health_timeout):
                return await self._client.fetch(path)
        except TimeoutError:
            cause = f"No answer came in {self._health_timeout:g} s (--health_timeout)."
        except (RequestFailedError, RefusedError) as error:
            cause = str(error)
        raise kind(f"A poll of {path} failed. {cause} {_WITHOUT_METRICS * (kind is not HealthError)}".strip())


class _Choice(msgspec.Struct):
    text: str
    logprobs: dict[str, Any]


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class Probes:
    def __init__(self, client: HttpClient, has_salts: bool) -> None:
        """If the server takes `cache_salt`, every other probe bypasses its prefix cache."""
        self.asked = 0
        self.faults: list[str] = []
        self._client, self._has_salts = client, has_salts
        self._prompts = [words(random.Random(count), count) for count in _PROMPT_WORDS]
        self._idle: list[list[_Choice]] = []

    async def learn(self) -> None:
        try:
            self._idle = [await self._ask(prompt, is_salted=False) for prompt in self._prompts]
        except (RequestFailedError, RefusedError) as error:
            raise StageError(
                f"A probe failed on the idle server. {error} --no_probes leaves them out."
            ) from None

    async def keep_asking(self) -> None:
        for turn in itertools.count():
            await self._compare(turn % len(self._prompts), is_salted=turn % 2 == 0, when="under load")
            await asyncio.sleep(_PAUSE_SECONDS)

    async def ask_all(self) -> None:
        for number, is_salted in itertools.product(range(len(self._prompts)), (False, True)):
            await self._compare(number, is_salted=is_salted, when="after the load")

    async def _compare(self, number: int, *, is_salted: bool, when: str) -> None:
        with suppress(RefusedError):
            try:
                is_same = await self._ask(self._prompts[number], is_salted=is_salted) == self._idle[number]
                fault = None if is_same else "differed from its idle answer"
            except RequestFailedError as error:
                fault = f"failed ({error})"
            self.asked += 1
            if fault:
                self.faults.append(f"The probe of {_PROMPT_WORDS[number]} words {fault} {when}.")

    async def _ask(self, prompt: str, *, is_salted: bool) -> list[_Choice]:
        body = {"model": self._client.deployment.model, "prompt": prompt, "max_tokens": _NEW_TOKENS}
        body |= {"temperature": 0, "logprobs": 5, "ignore_eos": True}
        body |= {"cache_salt": secrets.token_hex(8)} if is_salted and self._has_salts else {}
        try:
            return msgspec.json.decode(
                await self._client.fetch("/v1/completions", body), type=_Completion
            ).choices
        except msgspec.MsgspecError as error:
            raise RequestFailedError(f"The reply is no completion with logprobs: {error}.") from None
