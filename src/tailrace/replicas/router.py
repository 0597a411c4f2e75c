"""`PrefixMap` as a request router of Ray Serve.

Ray's own prefix router cannot be imported without vLLM or SGLang, and its consistent hashing would send
every request with one system prompt to one replica.
"""

import time
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from tailrace.replicas.prefixes import PrefixMap

SPARE_PLACES = 2
"""Of each replica's `max_ongoing_requests`, left free so that a full one still reports its metrics."""

_UNSENT_SECONDS = 10.0
# Ray asks a replica whether it has room, and waits twice as long for each try.
_TRIES_OF_THE_BEST = 5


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
