"""The Ray Serve application. `build` is the `import_path` for Serve's own YAML files."""

import logging
import os
from typing import Any

import msgspec
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response

from tailrace import ray_cluster
from tailrace.errors import ConfigError
from tailrace.replicas.front import Front
from tailrace.replicas.options import OF_THE_PROCESS, ReplicasArgs
from tailrace.replicas.replica import Replica
from tailrace.replicas.router import SPARE_PLACES, PrefixRouter
from tailrace.replicas.status import DEPLOYMENT
from tailrace.server.sites import SitePolicy

_QUIET = {"enable_access_log": False, "log_level": "WARNING"}
# A replica that is no longer needed takes no new requests, and may finish its own for this long.
_DRAIN_SECONDS = 3600


def build(options: dict[str, Any]) -> serve.Application:
    """The replicas behind Ray Serve's proxies. `options` are the keys of `tailrace replicas`' file."""
    if given := [name for name in OF_THE_PROCESS if name in options]:
        raise ConfigError(f"'{given[0]}' is for the command tailrace replicas. Here Ray Serve sets that.")
    args = ReplicasArgs.parse({"api_key": os.environ.get("TAILRACE_API_KEY"), **options})
    ray_cluster.require_ray("starlette", args.specs())
    ray_cluster.join()
    ingress = serve.deployment(
        name="front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2**20,  # The queue, and its limit, are behind it.
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        logging_config=_QUIET,
    )(Ingress)
    sites = SitePolicy(args.origins(), args.hosts(), args.host, is_loopback=False)
    return ingress.bind(bind_replicas(args, logging.INFO), args.api_key, sites)


def bind_replicas(args: ReplicasArgs, log_level: int) -> serve.Application:
    specs = args.specs()
    batch = sum(spec.args.max_batch_size for spec in specs)
    scale: dict[str, Any]
    if scaling := args.autoscaling_config:
        most = scaling.max_replicas
        worked_out = {
            "target_ongoing_requests": scaling.target_ongoing_requests or batch / 2,
            "metrics_interval_s": min(10, scaling.look_back_period_s / 3),
        }
        scale = {"autoscaling_config": msgspec.structs.asdict(scaling) | worked_out}
    else:
        most = args.num_replicas or ray_cluster.natural_count(specs[0].args)
        scale = {"num_replicas": most}
    placement = ray_cluster.place(specs, most)
    deployment = serve.deployment(
        name=DEPLOYMENT,
        ray_actor_options={"num_cpus": placement.cpus, "num_gpus": placement.gpus},
        # What does not fit in a batch waits at the front: a new replica can take it, and no death loses it.
        max_ongoing_requests=batch + SPARE_PLACES,
        max_queued_requests=args.max_queue_size,
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter, max_backoff_s=0.05),
        health_check_period_s=2,
        max_constructor_retry_count=2,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        logging_config=_QUIET,
        **scale,
    )(Replica)
    application: serve.Application = deployment.bind(placement, log_level)
    return application


class Ingress:
    def __init__(self, replicas: DeploymentHandle[Any], api_key: str | None, sites: SitePolicy) -> None:
        self._front = Front(replicas, api_key, sites)

    async def __call__(self, _: Request) -> Response:
        return _ByFront(self._front)


class _ByFront(Response):
    """Ray Serve calls a response as an ASGI application, with the request's body still unread."""

    def __init__(self, front: Front) -> None:
        super().__init__()
        self._front = front

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._front(scope, receive, send)
