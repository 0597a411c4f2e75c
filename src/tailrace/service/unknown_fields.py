"""The log of the request fields that `ignore_unknown_fields` passes over."""

import logging
import threading
from collections.abc import Iterable

logger = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 100
MAX_LOGGED_LENGTH = 100


class UnknownFieldLog:
    """Clients choose the names, so each is logged once, cut short and escaped, and never with its value."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, names: Iterable[str]) -> None:
        for name in (each[:MAX_LOGGED_LENGTH] for each in names):
            with self._lock:
                if len(self._logged) == MAX_LOGGED_NAMES:
                    return
                if name in self._logged:
                    continue
                self._logged.add(name)
                is_last = len(self._logged) == MAX_LOGGED_NAMES
            end = " No further names are logged." if is_last else ""
            logger.warning("Ignoring the unknown field %a, in this request and in later ones.%s", name, end)
