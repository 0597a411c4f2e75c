"""KV cache events for subscribers such as routers: a snapshot of the prefix cache, then its changes."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tailrace.engine.messages import BlockChange, CachedBlock
from tailrace.errors import OverloadedError, UnavailableError
from tailrace.service.generation import Signal, fire

MAX_SUBSCRIBERS = 64


class KvIndex:
    """Tracks which cached blocks are reachable from the start of a prompt.

    A block can stay cached after its parent is evicted. No request can then hit it, and a router would
    mistake it for the start of a prompt, so it is reported as removed until the parent is cached again.
    """

    def __init__(self) -> None:
        self.reachable: dict[int, CachedBlock] = {}
        """By hash, with parents before their children."""
        self._cached: dict[int, CachedBlock] = {}
        self._children: dict[int | None, dict[int, CachedBlock]] = {}

    def apply(self, changes: Iterable[BlockChange]) -> list[BlockChange]:
        """Returns the changes to `reachable`."""
        news: list[BlockChange] = []
        for change in changes:
            news += self._remove(change) if isinstance(change, int) else self._store(change)
        return news

    def _store(self, block: CachedBlock) -> list[CachedBlock]:
        self._cached[block.hash] = block
        self._children.setdefault(block.parent, {})[block.hash] = block
        if block.parent is not None and block.parent not in self.reachable:
            return []
        found = self._with_descendants(block)
        self.reachable.update((each.hash, each) for each in found)
        return found

    def _remove(self, hash: int) -> list[int]:
        block = self._cached.pop(hash)
        siblings = self._children[block.parent]
        del siblings[hash]
        if not siblings:
            del self._children[block.parent]
        if hash not in self.reachable:
            return []
        return [self.reachable.pop(each.hash).hash for each in reversed(self._with_descendants(block))]

    def _with_descendants(self, block: CachedBlock) -> list[CachedBlock]:
        found, stack = [], [block]
        while stack:
            found.append(stack.pop())
            stack += self._children.get(found[-1].hash, {}).values()
        return found


class KvUpdate(NamedTuple):
    changes: list[BlockChange]
    is_snapshot: bool
    """If true, `changes` replaces everything that the subscriber has received before."""


class Subscription:
    def __init__(self, max_backlog: int) -> None:
        self.max_backlog = max_backlog
        self.backlog: list[BlockChange] | None = None
        """None if the subscriber needs a snapshot, because it is new or has fallen too far behind."""


class KvEventPublisher:
    """The engine reports no changes until the first subscriber comes, when `watch` is called."""

    def __init__(self, watch: Callable[[], None]) -> None:
        self._watch: Callable[[], None] | None = watch
        self._index: KvIndex | None = None
        self._subscriptions: set[Subscription] = set()
        self._is_closed = False
        self._changed = Signal()
        self._lock = threading.Lock()

    @contextmanager
    def subscribed(self, max_backlog: int) -> Iterator[Subscription]:
        subscription = Subscription(max_backlog)
        with self._lock:
            if len(self._subscriptions) >= MAX_SUBSCRIBERS:
                raise OverloadedError(f"The KV events already have {MAX_SUBSCRIBERS} subscribers.")
            self._subscriptions.add(subscription)
            watch, self._watch = self._watch, None
        try:
            if watch is not None:
                watch()
            yield subscription
        finally:
            with self._lock:
                self._subscriptions.remove(subscription)

    async def next(self, subscription: Subscription) -> KvUpdate:
        while True:
            seen = self._changed.count
            if (news := self.take(subscription)) is not None:
                return news
            await self._changed.wait_async(seen)

    def take(self, subscription: Subscription) -> KvUpdate | None:
        if self._is_closed:
            raise UnavailableError("The model has been shut down.")
        with self._lock:
            if self._index is None:
                return None
            backlog, subscription.backlog = subscription.backlog, []
            if backlog is None:
                return KvUpdate(list(self._index.reachable.values()), is_snapshot=True)
        return KvUpdate(backlog, is_snapshot=False) if backlog else None

    def apply(self, changes: list[BlockChange]) -> None:
        if not changes and self._index is not None:
            return
        with self._lock:
            self._index = self._index or KvIndex()
            news = self._index.apply(changes)
            for subscription in self._subscriptions:
                if subscription.backlog is not None:
                    subscription.backlog += news
                    if len(subscription.backlog) > subscription.max_backlog:
                        subscription.backlog = None
        fire([self._changed])

    def close(self) -> None:
        """Ends all subscriptions. It takes no lock, since a finalizer may call it during any allocation."""
        self._is_closed, self._watch = True, None
        fire([self._changed])
