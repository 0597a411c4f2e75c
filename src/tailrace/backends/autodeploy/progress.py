"""Log lines for the long stages of a load."""

import logging
import time

from tailrace.host import format_bytes

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self, stage: str, total_bytes: int | None = None) -> None:
        self._stage, self._total, self._done = stage, total_bytes, 0
        self._logged_at = time.monotonic()
        logger.info("%s", stage)

    def advance(self, nbytes: int, name: str) -> None:
        self._done += nbytes
        if (now := time.monotonic()) - self._logged_at >= SECONDS_BETWEEN_LINES:
            self._logged_at = now
            share = f" ({self._done / self._total:.0%})" if self._total else ""
            logger.info("%s: %s read%s, at %a", self._stage, format_bytes(self._done), share, name)
