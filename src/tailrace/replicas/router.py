"""Which replica a request goes to, by how it begins, as a request router of Ray Serve.

Ray's own prefix router cannot be imported without vLLM or SGLang, and its consistent hashing would send
every request with one system prompt to one replica.
"""

import hashlib
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

Replica = TypeVar("Replica", bound=Hashable)

# About a KV block of text. Later pieces grow, so that the longest body has about a hundred.
_PIECE_BYTES = 128
_REMEMBERED_MARKS = 2**18
# A replica that has a prefix may be this much busier than the idlest: so many requests, or such a part.
_SPARE_REQUESTS = 2
_SPARE_PART = 0.25

_SEPARATE_CACHES = ("model", "lora_request", "cache_salt")
_PROMPT_IN_ORDER = ("system", "instructions", "tools", "prompt_token_ids", "prompt", "messages", "input")

SPARE_PLACES = 2
"""Of each replica's `max_ongoing_requests`, left free so that a full one still reports its metrics."""

_UNSENT_SECONDS = 10.0
# Ray asks a replica whether it has room, and waits twice as long for each try.
_TRIES_OF_THE_BEST = 5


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


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """A request counts from the moment of its choice, or all of a burst would see the same idlest replica."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._prefixes = PrefixMap[ReplicaID]()
        self._loads = Counter[ReplicaID]()
        self._places: dict[str, ReplicaID] = {}
        self._unsent: dict[str, float] = {}
        """When to stop counting each: Ray does not tell of a request that is cancelled before it is sent."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        request, now = pending_request.metadata.internal_request_id, time.monotonic()
        for each in [request, *(each for each, deadline in self._unsent.items() if deadline < now)]:
            self._uncount(each)
        with_room = {
            each.replica_id: each
            for each in candidate_replicas
            if self._loads[each.replica_id] < each.max_ongoing_requests - SPARE_PLACES
        }
        if not with_room:
            return []
        marks = pending_request.args[0]
        best = self._prefixes.choose(marks, {each: self._loads[each] for each in with_room})
        self._prefixes.note(marks, best)
        self._count(request, best)
        self._unsent[request] = now + _UNSENT_SECONDS
        return [*[[with_room[best]]] * _TRIES_OF_THE_BEST, list(with_room.values())]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._count(pending_request.metadata.internal_request_id, replica_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        if self._places.get(internal_request_id) == replica_id:
            self._uncount(internal_request_id)

    def _count(self, request: str, replica: ReplicaID) -> None:
        self._uncount(request)
        self._places[request] = replica
        self._loads[replica] += 1

    def _uncount(self, request: str) -> None:
        self._unsent.pop(request, None)
        if (replica := self._places.pop(request, None)) is not None:
            self._loads[replica] -= 1
            if not self._loads[replica]:
                del self._loads[replica]
