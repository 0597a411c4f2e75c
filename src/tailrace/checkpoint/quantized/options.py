"""Reading a tool's settings, and refusing by name those that are not implemented."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tailrace.checkpoint.settings import Settings
from tailrace.errors import CheckpointError

_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size"}


def require(origin: str, key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        choices = ", ".join(str(choice) for choice in supported if choice)
        raise CheckpointError(
            f"{origin} sets {key} to {value!r:.200}, which is not implemented."
            + (f" Supported: {choices}." if choices else "")
        )


def require_unset(settings: Settings, *keys: str) -> None:
    for key in keys:
        require(settings.origin, key, settings.get(key) or None, None)


def word(settings: Settings, key: str, *supported: str | None) -> str | None:
    """One of the `supported` words, in any case, or None if the key is not set."""
    value: str | None = settings.value(key, str | None, None)
    value = value.lower() if value else None
    require(settings.origin, key, value, None, *supported)
    return value


def section(settings: Settings, key: str) -> Settings:
    """The object under a key. It is empty if the key is not set."""
    return Settings(settings.value(key, dict[str, Any] | None, None) or {}, f"{key} in {settings.origin}")


def pattern(origin: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise CheckpointError(f"{origin} has {text!r}, which is not a regular expression: {error}.") from None


class Grouping(NamedTuple):
    """How one module's integers are scaled."""

    bits: int
    size: int | None
    """The inputs that share a scale. None is a whole row."""
    symmetric: bool
    reordered: bool
    """Groups are not runs of inputs, so a tensor must give each input's group."""


def group_size(settings: Settings, default: int) -> int | None:
    size: int | None = settings.value("group_size", int | None, default)
    if size is not None and size <= 0 and size != -1:
        raise CheckpointError(f"{settings.origin}: 'group_size' cannot be {size}. Expected -1, or above 0.")
    return None if size == -1 else size


class ModuleSettings:
    """AWQ's or GPTQ's settings, with the exceptions that GPTQModel lists under `dynamic`."""

    def __init__(self, settings: Settings) -> None:
        require_unset(settings, "is_marlin_format", "rotation", "adapter")
        word(settings, "pack_dtype", "int32")
        self.common = Settings(_renamed(settings), settings.origin)
        dynamic = section(settings, "dynamic")
        self.exceptions = [
            (
                pattern(dynamic.origin, key.removeprefix("+:")),
                Settings({**self.common, **_renamed(section(dynamic, key))}, dynamic.origin),
            )
            for key in dynamic
            if not key.startswith("-:")  # Left unquantized, as the tensors show.
        ]

    def all(self) -> list[Settings]:
        return [self.common, *(settings for _, settings in self.exceptions)]

    def of(self, module: str) -> Settings:
        return next((settings for names, settings in self.exceptions if names.match(module)), self.common)


def _renamed(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {_SYNONYMS.get(key, key): value for key, value in settings.items()}
