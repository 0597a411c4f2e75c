"""Few writes are in flight at once, and no stream can starve the others."""

import asyncio

import pytest

from tailrace.protocols import grpc as grpc_protocol
from tailrace.protocols.grpc import MAX_CONCURRENT_WRITES, WriteLimiter


@pytest.fixture
def stopped_clock(monkeypatch):
    monkeypatch.setattr(grpc_protocol, "PERMIT_SECONDS", 1000)
    monkeypatch.setattr(grpc_protocol, "ACCEPT_PRIORITY_SECONDS", 1000)


def given(asked):
    return [index for index, permit in enumerate(asked) if permit.done() and not permit.cancelled()]


@pytest.mark.parametrize(("is_call_arriving", "places"), [(False, MAX_CONCURRENT_WRITES), (True, 1)])
def test_permits_go_in_order_past_those_who_left(stopped_clock, is_call_arriving, places):
    async def check():
        limiter = WriteLimiter()
        if is_call_arriving:
            limiter.prioritize_accepts()
        asked = [limiter.acquire() for _ in range(100)]
        assert given(asked) == [*range(places)]
        asked[places].cancel()
        limiter.release(asked[0])
        assert given(asked) == [*range(places), places + 1]

    asyncio.run(check())


def test_a_permit_that_is_never_released_expires():
    async def check():
        limiter = WriteLimiter()
        asked = [limiter.acquire() for _ in range(5 * MAX_CONCURRENT_WRITES)]
        await asyncio.wait(asked, timeout=30)
        assert len(given(asked)) == len(asked)

    asyncio.run(check())


def test_releasing_an_expired_permit_frees_no_other_place(stopped_clock, monkeypatch):
    async def check():
        limiter = WriteLimiter()
        with monkeypatch.context() as patch:
            patch.setattr(grpc_protocol, "PERMIT_SECONDS", 0)
            late = limiter.acquire()
        asked = [limiter.acquire() for _ in range(100)]
        limiter.release(late)
        assert given(asked) == [*range(MAX_CONCURRENT_WRITES)]

    asyncio.run(check())
