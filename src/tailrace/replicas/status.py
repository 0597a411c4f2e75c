"""What Ray Serve knows of the replicas, and what they report."""

from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray import serve
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatusOverview

from tailrace.errors import UnavailableError

DEPLOYMENT = "replica"

_METRICS_SECONDS = 8.0


def application_status(name: str) -> ApplicationStatusOverview | None:
    """Waits for Ray's controller."""
    return serve.status().applications.get(name)


def running_replicas(status: ApplicationStatusOverview | None) -> int:
    deployment = status.deployments.get(DEPLOYMENT) if status else None
    states: dict[Any, int] = deployment.replica_states if deployment else {}
    return states.get("RUNNING", 0)


async def gather_metrics(replicas: DeploymentHandle[Any]) -> list[tuple[str, str]]:
    """The name and the Prometheus text of each living replica."""
    try:
        reports = await replicas.broadcast("metrics").results_async(
            timeout_s=_METRICS_SECONDS, return_exceptions=True
        )
    except (RayServeException, TimeoutError):
        raise UnavailableError("No replica is running, or one is slow to report.") from None
    return [report for report in reports if not isinstance(report, BaseException)]


def merge_metrics(reports: list[tuple[str, str]]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Merged(reports))
    return generate_latest(registry)


class _Merged(Collector):
    def __init__(self, reports: list[tuple[str, str]]) -> None:
        self._reports = reports

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for replica, text in self._reports:
            for family in text_string_to_metric_families(text):
                merged = families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                merged.samples += [
                    sample._replace(labels=sample.labels | {"replica": replica}) for sample in family.samples
                ]
        return list(families.values())
