"""Reasoning effort as an upper limit, and what else a chat template can express.

Agents send an effort whatever the model, so refusing each level that a model lacks would shut them out.
"""

from typing import Any, Literal, NamedTuple, get_args

from tailrace.errors import InvalidRequestError
from tailrace.service import ModelService

_HELLO = [{"role": "user", "content": "Hello"}]

EffortLevel = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
"""OpenAI's levels, from least to most."""
EFFORTS: tuple[str, ...] = get_args(EffortLevel)

# A model with one level of reasoning counts as `medium`.
_BELOW_MEDIUM = ("none", "minimal", "low")


def reasoning_switch(is_on: bool) -> dict[str, Any]:
    """Template variables. Qwen's templates know the first name, and DeepSeek's the second."""
    return {"enable_thinking": is_on, "thinking": is_on}


def has_reasoning_switch(service: ModelService) -> bool:
    return _tells_apart(service, reasoning_switch(True), reasoning_switch(False))


def has_effort_levels(service: ModelService) -> bool:
    low, high = (reasoning_switch(True) | {"reasoning_effort": level} for level in ("low", "high"))
    return _tells_apart(service, low, high)


def shows_later_system_messages(service: ModelService) -> bool:
    """Many templates refuse one that is not first, drop it, or move it to the start."""
    roles = "system", "user", "system"
    text = _rendered(service, [{"role": role, "content": f"probe{i}"} for i, role in enumerate(roles)], {})
    return 0 <= text.find("probe1") < text.find("probe2")


def _tells_apart(service: ModelService, *variables: dict[str, Any]) -> bool:
    one, other = (_rendered(service, _HELLO, each) for each in variables)
    return bool(one and other) and one != other


def _rendered(service: ModelService, messages: list[dict[str, str]], variables: dict[str, Any]) -> str:
    """Empty if the template refuses."""
    try:
        return service.tokenizer.render_chat(messages, **variables) if service.tokenizer else ""
    except InvalidRequestError:
        return ""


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
