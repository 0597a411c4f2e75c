"""What a shared cache gives up when it is full."""

import pytest

from tailrace.bounded_cache import BoundedCache


def test_the_least_recently_used_goes_first():
    cache = BoundedCache(40, max_entries=3, budget_share=None)
    for name in "abc":
        cache.put(name, name, 2)
    cache.get("a")
    cache.peek("b")
    cache.put("d", "d", 2)
    assert list(filter(cache.peek, "abcd")) == ["a", "c", "d"]


@pytest.mark.parametrize("size", [2**16, 2**20, 15 * 2**20, 2**24, 2**24 + 1, 2**30])
def test_no_number_of_large_entries_pushes_out_the_small_ones(size):
    cache = BoundedCache(2**26, budget_share=None)
    for number in range(1000):
        cache.put(number, 4000, 4000)
    for number in range(1000, 3000):
        assert cache.put(number, size, size) == (size <= 2**24) == (cache.peek(number) is not None)
    assert all(map(cache.peek, range(1000)))
    assert sum(filter(None, map(cache.peek, range(3000)))) <= 2**26


def test_a_large_entry_finds_room_among_small_ones():
    cache = BoundedCache(100, budget_share=None)
    for number in range(100):
        cache.put(number, True, 1)
    assert cache.put("large", True, 25)
    assert list(filter(cache.peek, range(100))) == list(range(25, 100))
