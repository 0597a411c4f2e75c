"""What a client is told when the fault is ours."""

import logging
import traceback

from tailrace.errors import TailraceError

logger = logging.getLogger(__name__)


def as_told(error: Exception) -> TailraceError:
    """Our own errors are written for the client. Any other goes to the log."""
    if isinstance(error, TailraceError):
        return error
    # The message may quote the request, so it is escaped and cut short.
    logger.error("A request failed with %.300a\n%s", error, "".join(traceback.format_tb(error.__traceback__)))
    return TailraceError("Internal error; the server's log has the details.")
