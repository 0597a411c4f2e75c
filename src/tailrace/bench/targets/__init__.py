"""What a run drives: an engine in this process, or a server. Each is imported only when chosen."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol

from tailrace.bench.datasets import Row
from tailrace.bench.load import Send


class Target(Protocol):
    @property
    def iterations(self) -> Sequence[object]:
        """A record of each measured step, if they were asked for."""

    def prepare(self, row: Row) -> Send:
        """Does ahead of time all that should not be timed."""

    def prepare_warm_up(self, rows: Sequence[Row], count: int) -> list[Send]:
        """Requests like the first of `rows`, that leave none of `rows` in the prefix cache."""

    def connected(self) -> AbstractAsyncContextManager[object]:
        """Requests may be sent inside it."""

    def measuring(self) -> AbstractContextManager[object]:
        """Spans the requests that count."""

    def close(self) -> None: ...

    def describe(self) -> dict[str, Any]:
        """Its sections of the report, `engine` and `world_info` among them. Called once it is closed."""

    def compare_with_limits(self) -> dict[str, Any]:
        """The `roofline` section, if it ran on this machine. Takes seconds, once it is closed."""
