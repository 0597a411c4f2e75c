"""Text out: the growing output of one call, and a reader that takes what is new.

The service writes under its lock, and readers take none. That works because lists only grow,
`pieces` grows last, and `finish_reason` and `finished` are set after all that they cover.
Nothing is queued for a reader, so one that never reads costs only its own output.
"""

import copy
import itertools
import time
from collections.abc import Sequence

import msgspec

from tailrace.backends.interface import TokenScore
from tailrace.engine import SequenceRequest, SequenceUpdate
from tailrace.errors import TailraceError
from tailrace.service.adapters import LoadedAdapter
from tailrace.service.admission import ChatParams, Request
from tailrace.service.wakeups import Signal
from tailrace.text import TextStream, Tokenizer
from tailrace.text.stream import Marker
from tailrace.types import FinishReason

_sequence_ids = itertools.count()


class Choice:
    """One sequence in the engine."""

    def __init__(self, request: Request, number: int, tokenizer: Tokenizer | None) -> None:
        self.id = next(_sequence_ids)
        self.request = request
        self.number = number
        self.token_ids: list[int] = []
        self.scores: list[TokenScore] = []
        self.offsets: list[int] = []
        """Where each token starts in the text. Kept only along with scores."""
        self.pieces: list[str] = []
        """The text that each token released, which is empty while it might begin a stop string."""
        self.tail = ""
        """The text still held back when the choice ended."""
        self.prompt_scores: list[TokenScore] | None = None
        self.cached_tokens = 0
        self.stop_reason: str | int | None = None
        self.finish_reason: FinishReason | None = None
        self.last_token_time: float | None = None
        params = request.params
        self._text: TextStream | None = None
        if tokenizer is not None and params.detokenize:
            self._text = TextStream(
                tokenizer,
                request.prompt.token_ids,
                stop=params.stop or (),
                include_stop=params.include_stop_str_in_output,
                skip_special_tokens=params.skip_special_tokens,
                min_tokens=request.sampling.min_tokens,
                marker_ids=params.marker_ids if isinstance(params, ChatParams) else (),
            )
        self.markers: Sequence[Marker] = () if self._text is None else self._text.markers

    def for_engine(self, offline: bool, siblings: Sequence["Choice"]) -> SequenceRequest:
        request = self.request
        return SequenceRequest(
            id=self.id,
            prompt=request.prompt.token_ids,
            max_tokens=request.max_tokens,
            sampling=msgspec.structs.replace(request.sampling, choice=self.number),
            cache_salt=request.cache_salt,
            offline=offline,
            grammar=request.grammar,
            beams=request.beams and msgspec.structs.replace(request.beams, ids=tuple(c.id for c in siblings)),
            images=tuple(request.images),
        )

    def extend(self, update: SequenceUpdate) -> None:
        if update.cached_tokens is not None:
            self.cached_tokens = update.cached_tokens
            self.request.images.clear()
        if update.prompt_scores is not None:
            self.prompt_scores = update.prompt_scores
        text = self._text
        for position, token in enumerate(update.tokens):
            self.token_ids.append(token)
            if update.scores is not None:
                self.scores.append(update.scores[position])
                self.offsets.append(0 if text is None else text.decoded_length)
            is_shown = True
            if token in self.request.sampling.stop_token_ids:
                is_shown = self.request.params.include_stop_str_in_output
                self.stop_reason = token if token in (self.request.params.stop_token_ids or ()) else None
            self.pieces.append(text.push(token) if text is not None and is_shown else "")
            if text is not None and text.stop_match is not None:
                self.finish("stop")
                return
        if update.finish_reason in ("stop", "length"):
            self.finish(update.finish_reason)

    def finish(self, reason: FinishReason) -> None:
        self.request.images.clear()
        text, self._text = self._text, None
        if text is not None:
            self.tail = text.finish()
            if text.stop_match is not None:
                reason, self.stop_reason = "stop", text.stop_match
        self.finish_reason = reason


class Generation:
    """Every choice of every prompt of one call. They are queued, aborted and failed together."""

    def __init__(self, requests: Sequence[Request], tokenizer: Tokenizer | None, *, streaming: bool) -> None:
        self.requests = requests
        self.choices = [
            Choice(each, number, tokenizer) for each in requests for number in range(each.params.n)
        ]
        self.streaming = streaming
        self.adapter: LoadedAdapter | None = None
        """Set before it is submitted."""
        self.arrival_time = time.monotonic()
        self.open_choices = len(self.choices)
        self.error: TailraceError | None = None
        self.finished = False
        self.changed = Signal()
        """Fires at the end and, if streaming, after each step that adds to the output."""

    def for_engine(self, offline: bool) -> list[SequenceRequest]:
        """A search is one request, whose results are all of its choices."""
        return [
            choice.for_engine(offline, self.choices[index : index + choice.request.params.n])
            for index, choice in enumerate(self.choices)
            if not (choice.number and choice.request.beams)
        ]

    @property
    def cached_tokens(self) -> int:
        """A prompt counts once, as it does in the number of prompt tokens."""
        return sum(choice.cached_tokens for choice in self.choices if choice.number == 0)


class Delta(msgspec.Struct):
    """What one choice has added since it was last read."""

    index: int
    choice: Choice
    is_first: bool
    text: str
    token_ids: list[int]
    scores: list[TokenScore]
    offsets: list[int]
    finish_reason: FinishReason | None


class Reader:
    """One consumer's place in a generation: wait, `read`, and repeat until `done`."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.done = False
        self.tokens_read = 0
        self._positions = dict.fromkeys(range(len(generation.choices)), 0)
        """For each choice whose end is yet to be read."""
        self._seen = 0

    def wait(self, timeout: float | None = None) -> bool:
        return self.generation.finished or self.generation.changed.wait(self._seen, timeout)

    async def wait_async(self) -> None:
        if not self.generation.finished:
            await self.generation.changed.wait_async(self._seen)

    @property
    def unread_scores(self) -> int:
        """What makes a read costly to present."""
        count = 0
        for index, position in self._positions.items():
            choice = self.generation.choices[index]
            count += len(choice.scores) - position if choice.scores else 0
            count += len(choice.prompt_scores or ()) if position == 0 else 0
        return count

    def read(self) -> list[Delta]:
        """Raises the generation's error, if it has failed."""
        generation = self.generation
        self._seen = generation.changed.count
        finished = generation.finished
        if generation.error is not None:
            # A copy, so that the stored error never holds the caller's frames.
            raise copy.copy(generation.error)
        deltas = []
        for index, start in list(self._positions.items()):
            choice = generation.choices[index]
            finish_reason = choice.finish_reason
            end = len(choice.pieces)
            if finish_reason is not None:
                del self._positions[index]
            elif end > start:
                self._positions[index] = end
            else:
                continue
            self.tokens_read += end - start
            text = "".join(choice.pieces[start:end]) + (choice.tail if finish_reason else "")
            new = choice.token_ids[start:end], choice.scores[start:end], choice.offsets[start:end]
            deltas.append(Delta(index, choice, start == 0, text, *new, finish_reason))
        self.done = finished or not self._positions
        return deltas
