"""The blocks of a prefix cache that a new request could use, kept from the engine's changes."""

from collections.abc import Iterable

from tailrace.engine.messages import BlockChange, CachedBlock


class KvIndex:
    """A cached block can outlive one before it. No request can then reach it, and a router would take
    it for the start of a prompt. So it is withdrawn, until the gap is filled.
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
