"""Which function decides how each architecture is served."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TypeAlias, TypeVar

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, NoTarget, require_layout, require_own_class
from tailrace.models.target import Target

Route: TypeAlias = Callable[[ModelConfig, LlmArgs, ComputeCapability], type[Target]]
AnyRoute = TypeVar("AnyRoute", bound=Route)

_routes: dict[str, Route] = {}


def routes(*architectures: str) -> Callable[[AnyRoute], AnyRoute]:
    """Registers a family's route under all of the names or, if one is taken, under none."""
    if not architectures or not all(isinstance(name, str) and name for name in architectures):
        raise TypeError('routes takes one or more architecture names: @routes("LlamaForCausalLM")')

    def register(route: AnyRoute) -> AnyRoute:
        for name in architectures:
            if name in _routes:
                raise ValueError(f"{name} already has a route, in {_routes[name].__module__}.")
            if architectures.count(name) > 1:
                raise ValueError(f"{name} is listed twice.")
        _routes.update(dict.fromkeys(architectures, route))
        return route

    return register


def registered_routes() -> Mapping[str, Route]:
    """A read-only view of the registry, by architecture name."""
    return MappingProxyType(_routes)


def has_callers_route(architecture: str) -> bool:
    """Whether its route was registered from outside Tailrace, so that no other process would know it."""
    return architecture in _routes and not _routes[architecture].__module__.startswith("tailrace.")


def resolve_target(
    model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability = None
) -> type[Target]:
    if llm_args.modeling_v2 == "off":
        raise NoTarget("modeling_v2='off' turns native targets off.")
    architecture = model_config.architecture
    if architecture not in _routes:
        raise NoTarget(
            f"No route serves the architecture {architecture!r}. Registered: {', '.join(sorted(_routes))}."
        )
    if not has_callers_route(architecture):
        require_own_class(model_config, llm_args)
    target = _routes[architecture](model_config, llm_args, compute_capability)
    if llm_args.world_size > 1:
        if has_callers_route(architecture):
            raise NoTarget(
                "Ranks are other processes, which would not know a route that you have registered."
            )
        require_layout(target, model_config, llm_args)
    return target
