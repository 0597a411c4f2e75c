"""What the backend asks of its ranks, wherever they run."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tailrace.backends.interface import BackendInfo
from tailrace.errors import EngineError

# A rank's death breaks its peers' exchanges, and their errors may be the first news of it.
CAUSE_SECONDS = 2


class Loaded(NamedTuple):
    info: BackendInfo
    weight_bytes: int
    transport: str


class Failure(NamedTuple):
    """A rank's answer to a call that raised."""

    error: Exception


class Crew(Protocol):
    kind: str
    """For the start-up line."""

    def tell(self, call: tuple[Any, ...]) -> None:
        """Every rank makes the call, after those before it. If it fails, the next `ask` raises."""

    def ask(self, call: tuple[Any, ...]) -> list[Any]:
        """The same, and waits for each rank's answer. Raises as soon as any fails or dies."""

    def watch(self, on_death: Callable[[EngineError], None]) -> None:
        """Calls back once, from another thread, if a rank ends before `close`."""

    def close(self) -> None:
        """Ends every rank."""
