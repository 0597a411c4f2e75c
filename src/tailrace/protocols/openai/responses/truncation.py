"""`truncation: "auto"`: leaves out the oldest part of a conversation that is too long for the context."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from tailrace.errors import ContextLengthError
from tailrace.protocols.schemas import Json
from tailrace.text.roles import INSTRUCTIONS


class _Cut(NamedTuple):
    """Keeps `[:head]`, `[start:end]` and `[resume:]` of the messages."""

    head: int
    start: int
    end: int
    resume: int

    def apply(self, messages: list[Json]) -> list[Json]:
        return [*messages[: self.head], *messages[self.start : self.end], *messages[self.resume :]]


def truncated(messages: list[Json], count_tokens: Callable[[list[Json]], int], limit: int) -> list[Json]:
    """The most of `messages` that takes `limit` tokens or fewer. If nothing does, the least that is whole."""

    def fits(kept: list[Json]) -> bool:
        try:
            return count_tokens(kept) <= limit
        except ContextLengthError:
            return False

    if fits(messages) or not (cuts := _cuts(messages)):
        return messages
    mildest = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(cut.apply(messages)))
    return cuts[mildest].apply(messages)


def _cuts(messages: list[Json]) -> list[_Cut]:
    """Each way to shorten the conversation, mildest first.

    The system messages at the start always stay. Whole turns go first, each from a user's message to the
    next. An agent's last turn can outgrow the context by itself, so then its oldest calls go, with their
    results, while the user's message stays.
    """
    roles = [message["role"] for message in messages]
    head = next((index for index, role in enumerate(roles) if role not in INSTRUCTIONS), len(roles))
    boundaries = _outside_calls(messages)
    start, end = head, head
    cuts = []
    for index in boundaries:
        if roles[index] == "user":
            # A system message just before the user's is about the same turn.
            start, end = index - (index > head and roles[index - 1] in INSTRUCTIONS), index + 1
            if start > head:
                cuts.append(_Cut(head, start, end, end))
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    if last_user < end:
        steps = (index for index in boundaries if index > end and roles[index] == "assistant")
        cuts += [_Cut(head, start, end, index) for index in steps]
    return cuts


def _outside_calls(messages: list[Json]) -> list[int]:
    """The indexes at which a cut parts no result from its call."""
    awaited: set[str] = set()
    indexes = []
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "tool":
            awaited.add(message["tool_call_id"])
        awaited.difference_update(call["id"] for call in message.get("tool_calls", ()))
        if not awaited:
            indexes.append(index)
    return indexes[::-1]
