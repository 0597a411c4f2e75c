"""Reasoning effort, as an upper limit: a model runs at its highest level that is not above it.

Agents send an effort whatever the model, so refusing each level that a model lacks would shut them out.
"""

from typing import Any, NamedTuple

from tailrace.errors import InvalidRequestError
from tailrace.protocols.probes import has_effort_levels, has_reasoning_switch, reasoning_switch
from tailrace.service import ModelService

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""OpenAI's."""

# A model with one level of reasoning counts as `medium`.
_BELOW_MEDIUM = ("none", "minimal", "low")


class Effort(NamedTuple):
    level: str
    template_variables: dict[str, Any]


def effort_within(service: ModelService, limit: str) -> Effort | None:
    """None if the model cannot reason so little."""
    if limit != "none" and has_effort_levels(service):
        known = service.chat.effort_levels or EFFORTS
        if levels := [level for level in known if EFFORTS.index(level) <= EFFORTS.index(limit)]:
            return Effort(levels[-1], reasoning_switch(True) | {"reasoning_effort": levels[-1]})
    has_switch = has_reasoning_switch(service)
    if not (has_switch or service.chat.has_reasoning or service.chat.effort_levels):
        return Effort("none", {})
    if limit not in _BELOW_MEDIUM:
        return Effort("medium", reasoning_switch(True))
    return Effort("none", reasoning_switch(False)) if has_switch else None


def require_effort(service: ModelService, limit: str, param: str) -> Effort:
    if (effort := effort_within(service, limit)) is None:
        raise InvalidRequestError(f"'{param}' is {limit!r}, but this model cannot reason so little.", param)
    return effort
