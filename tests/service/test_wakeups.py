"""Streams make way while gRPC accepts a burst of calls."""

import asyncio

import pytest

from tailrace.service import wakeups


async def woken_at_once(streams):
    """How many wake in the next few turns of the loop. All must in the end."""
    signals = [wakeups.Signal() for _ in range(streams)]
    tasks = [asyncio.create_task(signal.wait_async(0)) for signal in signals]
    await asyncio.sleep(0)
    wakeups.fire(signals)
    for _ in range(streams + 2):
        await asyncio.sleep(0)
    count = sum(task.done() for task in tasks)
    async with asyncio.timeout(10):
        await asyncio.gather(*tasks)
    return count


@pytest.mark.parametrize(("streams", "is_burst", "expected"), [(64, False, 64), (8, True, 8), (64, True, 0)])
def test_only_a_crowd_waits_and_not_for_ever(monkeypatch, streams, is_burst, expected):
    monkeypatch.setattr(wakeups, "_way_made_until", float("inf") if is_burst else 0.0)
    monkeypatch.setattr(wakeups, "_LONGEST_DELAY_SECONDS", 0.5)
    assert asyncio.run(woken_at_once(streams)) == expected
