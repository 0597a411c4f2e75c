"""Reasoning effort as an upper limit.

Agents send an effort whatever the model, so refusing each level that a model lacks would shut them out.
"""

from tailrace.errors import InvalidRequestError
from tailrace.service import ModelService
from tailrace.text.effort import Effort, EffortLevel

__all__ = ["Effort", "EffortLevel", "require_effort"]


def require_effort(service: ModelService, limit: str, param: str) -> Effort:
    if (effort := service.chat.format.efforts.within(limit)) is None:
        raise InvalidRequestError(f"'{param}' is {limit!r}, but this model cannot reason so little.", param)
    return effort
