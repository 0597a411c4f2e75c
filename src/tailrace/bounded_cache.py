"""A cache that all clients share, where one client's large entries cannot push out everyone's small ones."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from tailrace.memory import budget

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_ENTRY_SHARE = 4


class BoundedCache(Generic[Key, Value]):
    """An LRU cache in which no entry takes over a quarter. It has no lock: only `peek` is thread-safe.

    Entries are grouped in size classes. Eviction takes the least recently used entry of the class that holds
    the most, so large entries cannot evict all the small ones.
    """

    def __init__(
        self,
        max_size: int,
        max_entries: int | None = None,
        *,
        budget_share: float | None = 1 / 16,
        reserves: bool = True,
    ) -> None:
        """With a `budget_share`, sizes are bytes, and the cache takes at most that much of the memory budget.

        It holds a reservation for them, unless `reserves` is false because the values have their own.
        """
        self._budget_share = budget_share
        self._max_size = max_size
        self._max_entries = max_entries
        self._reservation = budget.reserve() if budget_share and reserves else None
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._class_sizes = Counter[int]()
        self._count_cached = budget.count_cached if budget_share else lambda change: None

    def __del__(self) -> None:
        self._count_cached(-self._class_sizes.total())

    @property
    def capacity(self) -> int:
        if self._budget_share is None:
            return self._max_size
        return min(self._max_size, int(budget.limit * self._budget_share))

    @property
    def max_entry_size(self) -> int:
        return self.capacity // _ENTRY_SHARE

    def peek(self, key: Key) -> Value | None:
        """Returns the value without updating its recency."""
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def get(self, key: Key) -> Value | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self.peek(key)

    def put(self, key: Key, value: Value, size: int) -> bool:
        """Stores the value, or returns False and changes nothing if it is too large."""
        if size > self.max_entry_size:
            return False
        self.pop(key)
        if len(self._entries) == self._max_entries:
            self.pop(next(iter(self._entries)))
        capacity = max(self.capacity, size)  # Another thread may have just lowered the budget.
        while self._class_sizes.total() + size > capacity:
            self.pop(self._victim(size))
        self._entries[key] = value, size
        self._count(size, +1)
        return True

    def pop(self, key: Key) -> Value | None:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._count(entry[1], -1)
        return entry[0]

    def clear(self) -> None:
        for key in list(self._entries):
            self.pop(key)

    def _victim(self, new_size: int) -> Key:
        sizes = +self._class_sizes  # Unary plus drops the empty classes.
        if (own := _size_class(new_size)) in sizes:
            sizes[own] += new_size
        fullest = max(sizes, key=sizes.__getitem__)
        return next(key for key, (_, size) in self._entries.items() if _size_class(size) == fullest)

    def _count(self, size: int, sign: int) -> None:
        self._class_sizes[_size_class(size)] += sign * size
        self._count_cached(sign * size)
        if self._reservation is not None:  # The memory is already allocated, and the capacity bounds it.
            self._reservation.resize(self._class_sizes.total(), force=True)


def _size_class(size: int) -> int:
    """Sizes within a class differ by less than eight times."""
    return size.bit_length() // 3
