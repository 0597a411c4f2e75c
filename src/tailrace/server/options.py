"""The options of `tailrace serve`: a model's, and the server's own."""

from typing import Annotated, Literal

import msgspec

from tailrace.config import LlmArgs

Name = Annotated[str, msgspec.Meta(min_length=1)]


class ServeArgs(LlmArgs, kw_only=True, frozen=True):
    host: Name = "localhost"
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 8000
    """0 takes any free port."""
    served_model_name: Name | None = None
    api_key: Name | None = None
    """Never empty, so that an unset shell variable cannot open the server by accident."""
    shutdown_grace: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 5.0
    log_level: Literal["trace", "debug", "verbose", "info", "warning", "error", "internal_error"] = "info"

    def llm_args(self) -> LlmArgs:
        """Without the server's options, so that the key goes no further."""
        return LlmArgs(**{name: getattr(self, name) for name in LlmArgs.__struct_fields__})
