"""The metadata under one architecture's prefix."""

from typing import Annotated, Any, NoReturn

from msgspec import Meta

from tailrace.checkpoint.settings import Settings
from tailrace.errors import CheckpointError

Size = Annotated[int, Meta(ge=1, le=2**30)]
Count = Annotated[int, Meta(ge=0, le=2**14)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
ZeroIfUnset = Annotated[float, Meta(ge=0, le=1e30)]


class Keys:
    def __init__(self, metadata: Settings, architecture: str) -> None:
        self.metadata, self.architecture, self.origin = metadata, architecture, metadata.origin

    def __contains__(self, key: str) -> bool:
        return self.name(key) in self.metadata

    def name(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def value(self, key: str, kind: Any, *default: Any) -> Any:
        return self.metadata.value(self.name(key), kind, *default)

    def size(self, key: str, *default: int) -> int:
        value: int = self.value(key, Size, *default)
        return value

    def count(self, key: str) -> int:
        """0 if it is not set."""
        value: int = self.value(key, Count, 0)
        return value

    def flags(self, key: str, layers: int) -> list[bool]:
        """One for each layer. Those of the drafting layers may follow."""
        flags = self.value(key, list[bool | Annotated[int, Meta(ge=0, le=1)]])
        if len(flags) < layers:
            raise CheckpointError(
                f"{self.origin}: {self.name(key)} has {len(flags)} entries for {layers} layers."
            )
        return list(map(bool, flags[:layers]))

    def require(self, key: str, *allowed: Any) -> None:
        """If it is set."""
        if key in self and self.metadata[self.name(key)] not in allowed:
            self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        value = self.metadata[self.name(key)]
        raise CheckpointError(
            f"{self.origin} sets {self.name(key)} to {value!r:.100}, which is not implemented."
        )
