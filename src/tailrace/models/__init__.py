"""Model families. Each has a cheap `routing.py`, and a target that is imported only when chosen."""

from tailrace.models.bert import routing as _bert  # noqa: F401
from tailrace.models.llama import routing as _llama  # noqa: F401
from tailrace.models.mistral import routing as _mistral  # noqa: F401
from tailrace.models.qwen2 import routing as _qwen2  # noqa: F401
from tailrace.models.qwen3 import routing as _qwen3  # noqa: F401
from tailrace.models.registry import NoTarget, registered_routes, resolve_target, routes

__all__ = ["NoTarget", "registered_routes", "resolve_target", "routes"]
