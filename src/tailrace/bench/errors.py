"""What a benchmark raises on purpose."""

from tailrace.errors import TailraceError

_LONGEST_WAIT_SECONDS = 10


class DatasetError(TailraceError, ValueError):
    """A dataset is missing or malformed. The message names the row."""


class RequestFailedError(TailraceError):
    """A server did not answer a request in full."""


class RefusedError(TailraceError):
    """A server is full for now."""

    def __init__(self, retry_after: object) -> None:
        super().__init__("The server is full.")
        hint = str(retry_after)
        self.wait_seconds = min(int(hint), _LONGEST_WAIT_SECONDS) if hint.isdecimal() and len(hint) < 9 else 1


class StageError(TailraceError):
    """A stress run cannot go on."""
