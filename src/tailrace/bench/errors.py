"""What a benchmark raises on purpose."""

from tailrace.errors import TailraceError


class DatasetError(TailraceError, ValueError):
    """A dataset is missing or malformed. The message names the row."""


class RequestFailedError(TailraceError):
    """A server did not answer a request in full."""
