"""The options of `tailrace serve`: a model's, and the server's own."""

import re
from typing import Annotated, Literal

import msgspec

from tailrace.config import LlmArgs
from tailrace.errors import ConfigError

Name = Annotated[str, msgspec.Meta(min_length=1)]
Names = str | tuple[str, ...] | None
"""A list, or its items with commas between them."""

_HOST = r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])"
_ORIGIN = rf"[a-z][a-z0-9+.-]*://{_HOST}(:[0-9]+)?/?"


class ServeArgs(LlmArgs, kw_only=True, frozen=True):
    host: Name = "localhost"
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 8000
    """0 takes any free port."""
    served_model_name: Name | None = None
    api_key: Name | None = None
    """Never empty, so that an unset shell variable cannot open the server by accident."""
    shutdown_grace: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 5.0
    log_level: Literal["trace", "debug", "verbose", "info", "warning", "error", "internal_error"] = "info"
    allowed_origins: Names = None
    allowed_hosts: Names = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.origins()
        self.hosts()

    def origins(self) -> set[str]:
        """As browsers write them: in lower case, with no default port and no slash."""
        listed = _listed("allowed_origins", self.allowed_origins, _ORIGIN, "https://app.example:8443")
        return {re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", each.rstrip("/")) for each in listed}

    def hosts(self) -> set[str]:
        return set(_listed("allowed_hosts", self.allowed_hosts, _HOST, "llm.example, with no port"))

    def llm_args(self) -> LlmArgs:
        """Without the server's options, so that the key goes no further."""
        return LlmArgs(**{name: getattr(self, name) for name in LlmArgs.__struct_fields__})


def _listed(option: str, names: Names, pattern: str, example: str) -> list[str]:
    items = names.split(",") if isinstance(names, str) else names or ()
    listed = [item.strip().lower() for item in items if item.strip()]
    for item in listed:
        if item != "*" and not re.fullmatch(pattern, item):
            raise ConfigError(f"{option} holds {item!r}, but each item must be * or like {example}")
    return listed
