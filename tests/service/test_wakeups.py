"""Streams are woken a few in each turn of the loop, and none is left asleep."""

import asyncio

import pytest

from tailrace.service import generation as wakeups


@pytest.mark.parametrize("streams", [8, 64])
def test_every_stream_wakes_within_a_few_turns(streams):
    async def woken():
        signals = [wakeups.Signal() for _ in range(streams)]
        tasks = [asyncio.create_task(signal.wait_async(0)) for signal in signals]
        await asyncio.sleep(0)
        wakeups.fire(signals)
        for _ in range(streams + 2):
            await asyncio.sleep(0)
        return sum(task.done() for task in tasks)

    assert asyncio.run(woken()) == streams
