"""What a chat template can express, found by rendering small chats with it."""

from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.service import ModelService

_HELLO = [{"role": "user", "content": "Hello"}]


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
