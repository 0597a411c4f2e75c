"""Finds stop strings in text that arrives in fragments."""

from collections.abc import Sequence

from tailrace.errors import InvalidRequestError


class StopScanner:
    """The stop string that ends first wins, then the longest, so fragment boundaries do not matter."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = (stops,) if isinstance(stops, str) else tuple(stops)
        if "" in self._stops:
            raise InvalidRequestError("A stop string cannot be empty.", "stop")
        self._include_stop = include_stop
        self._first_characters = frozenset(stop[0] for stop in self._stops)
        self._tail = ""
        """The longest end of the text that begins a stop string. Unless stops are included, it is unshown."""
        self.match: str | None = None

    def feed(self, text: str, may_stop: bool) -> str:
        """The text that no stop string can take back."""
        if not self._tail and self._first_characters.isdisjoint(text):
            return text
        window, seen = self._tail + text, len(self._tail)
        if may_stop and (span := self._first_match(window, seen)):
            start, end = span
            self.match, self._tail = window[start:end], ""
            return window[seen:end] if self._include_stop else window[:start]
        start = self._start_of_tail(window)
        self._tail = window[start:]
        return text if self._include_stop else window[:start]

    def flush(self) -> str:
        tail, self._tail = self._tail, ""
        return "" if self._include_stop else tail

    def _first_match(self, window: str, seen: int) -> tuple[int, int] | None:
        """Among matches that end after `seen`: one that ended before was passed over on purpose."""
        best = None
        for stop in self._stops:
            start = window.find(stop, max(0, seen - len(stop) + 1))
            if start >= 0 and (best is None or (start + len(stop), start) < best):
                best = (start + len(stop), start)
        return None if best is None else (best[1], best[0])

    def _start_of_tail(self, window: str) -> int:
        for start, character in enumerate(window):
            if character in self._first_characters:
                tail = window[start:]
                if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                    return start
        return len(window)
