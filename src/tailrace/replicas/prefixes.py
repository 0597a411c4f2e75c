"""Which replica a request should go to, from how its prompt begins and how busy each one is."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import msgspec

Replica = TypeVar("Replica", bound=Hashable)

# About a KV block of text. Later pieces grow, so that the longest body has about a hundred.
_PIECE_BYTES = 128
_REMEMBERED_MARKS = 2**18
# A replica that has a prefix may be this much busier than the idlest: so many requests, or such a part.
_SPARE_REQUESTS = 2
_SPARE_PART = 0.25

_SEPARATE_CACHES = ("model", "lora_request", "cache_salt")
_PROMPT_IN_ORDER = ("system", "instructions", "tools", "prompt_token_ids", "prompt", "messages", "input")


def prefix_marks(fields: Mapping[str, msgspec.Raw]) -> list[bytes]:
    """Hashes of ever longer beginnings of the prompt's JSON, which needs no tokenizer."""
    digest = hashlib.sha256(b"\0".join(fields.get(name, b"") for name in _SEPARATE_CACHES))
    text = b"".join(fields.get(name, b"") for name in _PROMPT_IN_ORDER)
    marks, start = [], 0
    while (end := start + max(_PIECE_BYTES, start // 8)) <= len(text):
        digest.update(text[start:end])
        marks.append(digest.digest()[:8])
        start = end
    return marks


class PrefixMap(Generic[Replica]):
    """Remembers where prefixes were sent. It is only a guess at the caches: a wrong one costs a prefill."""

    def __init__(self, size: int = _REMEMBERED_MARKS) -> None:
        self._size = size
        self._holders: OrderedDict[bytes, set[Replica]] = OrderedDict()
        self._turns = 0

    def choose(self, marks: Sequence[bytes], loads: Mapping[Replica, int]) -> Replica:
        """Of the replicas in `loads` that are not too busy, the idlest of those with the longest prefix."""
        least = min(loads.values())
        most = least + max(_SPARE_REQUESTS, _SPARE_PART * least)
        chosen = [replica for replica, load in loads.items() if load <= most]
        for mark in marks:
            holders = self._holders.get(mark, ())
            if not (with_mark := [replica for replica in chosen if replica in holders]):
                break
            chosen = with_mark
        least = min(loads[replica] for replica in chosen)
        chosen = [replica for replica in chosen if loads[replica] == least]
        self._turns += len(chosen) > 1  # Equals take turns, so that all caches are used at a low load too.
        return chosen[self._turns % len(chosen)]

    def note(self, marks: Sequence[bytes], replica: Replica) -> None:
        for mark in reversed(marks):  # So that a prefix is forgotten from its end.
            self._holders.setdefault(mark, set()).add(replica)
            self._holders.move_to_end(mark)
        while len(self._holders) > self._size:
            self._holders.popitem(last=False)
