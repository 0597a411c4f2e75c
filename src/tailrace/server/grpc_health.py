"""`grpc.health.v1`, answered from the models' state at the moment of each call."""

import asyncio
from collections.abc import Collection
from typing import Any

from grpc_health.v1.health_pb2 import DESCRIPTOR, HealthCheckResponse

from tailrace.errors import ModelNotFoundError, UnavailableError
from tailrace.protocols.grpc import Context, GrpcService
from tailrace.service import ModelManager

LIVENESS = "liveness"

_WATCH_SECONDS = 0.2


def health_service(models: ModelManager, services: Collection[str]) -> GrpcService:
    def status_of(service: str) -> Any:
        if service == LIVENESS:
            return HealthCheckResponse.SERVING
        if service and service not in services:
            return HealthCheckResponse.SERVICE_UNKNOWN
        try:
            models.check_ready()
        except UnavailableError:
            return HealthCheckResponse.NOT_SERVING
        return HealthCheckResponse.SERVING

    async def check(request: Any, _: Context) -> Any:
        if (status := status_of(request.service)) == HealthCheckResponse.SERVICE_UNKNOWN:
            raise ModelNotFoundError(f"There is no service {request.service[:200]!r}.")
        return HealthCheckResponse(status=status)

    async def watch(request: Any, context: Context) -> None:
        sent = None
        while True:  # Polled, since nothing announces a stall.
            if (status := status_of(request.service)) != sent:
                await context.write(HealthCheckResponse(status=(sent := status)))
            await asyncio.sleep(_WATCH_SECONDS)

    handlers = {"Check": check, "Watch": watch}
    return GrpcService(DESCRIPTOR.services_by_name["Health"], handlers, probes=handlers, endless=["Watch"])
