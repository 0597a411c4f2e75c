"""Incremental detokenization, with stop strings."""

from codecs import utf_8_decode
from collections.abc import Sequence
from typing import NamedTuple

from tailrace.errors import InvalidRequestError
from tailrace.text.tokenizer import TokenBytes, Tokenizer

_REPLACEMENT = "\ufffd"
_LONGEST_UNFINISHED_CHARACTER = 3


class StopScanner:
    """Finds stop strings in streamed text.

    The match that ends first wins, and then the longest, so the result does not depend on chunk boundaries.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = (stops,) if isinstance(stops, str) else tuple(stops)
        if "" in self._stops:
            raise InvalidRequestError("A stop string cannot be empty.", "stop")
        self._include_stop = include_stop
        self._first_characters = frozenset(stop[0] for stop in self._stops)
        self._tail = ""
        """The longest suffix that could start a stop string. It is held back unless stops are included."""
        self.match: str | None = None

    def feed(self, text: str, may_stop: bool) -> str:
        """Returns the text that is safe to emit, because no later stop string can include it."""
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
        """Returns the first match that ends after `seen`. Earlier ones were skipped for `min_tokens`."""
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


class Marker(NamedTuple):
    """A position in the text where the model generated a marker token, and not just the same characters."""

    start: int
    text: str


class Detokenizer:
    """An incremental detokenizer, which gives the text that the output adds to the prompt.

    It keeps only an incomplete UTF-8 character and a possible start of a stop string, so the cost of a token
    is constant. As with EOS, a stop string cannot end the output within the first `min_tokens` tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        min_tokens: int = 0,
        marker_ids: Sequence[int] = (),
    ) -> None:
        self._pieces = tokenizer.pieces(skip_special_tokens)
        self._markers = {token: tokenizer.token_bytes(token) for token in marker_ids}
        """Special tokens that are never skipped, since a parser waits for them."""
        self.markers: list[Marker] = []
        self._scanner = StopScanner(stop, include_stop)
        self._min_tokens = min_tokens
        self._token_count = 0
        prompt_end = _last_bytes(self._pieces, prompt_ids)
        self._at_start = not prompt_end
        self._unfinished = _unfinished_character(prompt_end)
        self._began_in_prompt = bool(self._unfinished)
        self.decoded_length = 0
        """Characters decoded so far, whether shown or held back."""

    @property
    def stop_match(self) -> str | None:
        """The stop string that ended the text. Tokens pushed after it are ignored."""
        return self._scanner.match

    def push(self, token_id: int) -> str:
        """Adds a token, and returns the text that is now safe to emit, which may be empty."""
        if self._scanner.match is not None:
            return ""
        self._token_count += 1
        text = self._pieces.texts.get(token_id)
        if text is not None and not (self._unfinished or self._at_start or token_id in self._markers):
            return self._release(text)
        piece = self._pieces[token_id] or self._markers.get(token_id, b"")
        if self._at_start and piece:
            piece, self._at_start = self._pieces.at_start(piece), False
        text = self._advance(piece, final=False)
        if token_id in self._markers:
            marker = piece.decode(errors="replace")
            self.markers.append(Marker(self.decoded_length - len(marker), marker))
        return text

    def finish(self) -> str:
        """Returns the text that was held back. An incomplete character becomes U+FFFD."""
        return self._advance(b"", final=True) + self._scanner.flush()

    def _advance(self, piece: bytes, final: bool) -> str:
        if self._scanner.match is not None:
            return ""
        data = self._unfinished + piece
        text, used = utf_8_decode(data, "replace", final)
        self._unfinished = data[used:]
        if self._began_in_prompt and text:
            self._began_in_prompt = False
            # If the output does not complete a character that the prompt began, no U+FFFD is emitted.
            if not data.startswith(_REPLACEMENT.encode()):
                text = text.removeprefix(_REPLACEMENT)
        return self._release(text)

    def _release(self, text: str) -> str:
        self.decoded_length += len(text)
        return self._scanner.feed(text, may_stop=self._token_count > self._min_tokens)


def _last_bytes(pieces: TokenBytes, ids: Sequence[int]) -> bytes:
    end = b""
    for token_id in reversed(ids):
        end = pieces[token_id] + end
        if len(end) >= _LONGEST_UNFINISHED_CHARACTER:
            break
    return end


def _unfinished_character(data: bytes) -> bytes:
    rest = data[utf_8_decode(data, "replace", False)[1] :]
    # Python also holds back the start of a surrogate, which nothing can finish.
    return rest if rest.decode(errors="replace") == _REPLACEMENT else b""
