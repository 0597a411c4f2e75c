"""Polls a server's health and metrics."""

import asyncio
import time

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from tailrace.bench.errors import RefusedError, RequestFailedError, StageError
from tailrace.bench.stress.http_client import HttpClient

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
