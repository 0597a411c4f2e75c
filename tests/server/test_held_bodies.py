"""Request bodies count against the memory budget, with each piece arriving in a known order."""

import asyncio

from tailrace.memory import budget
from tailrace.protocols.http import MAX_BODY_BYTES, Route
from tailrace.server.access import OriginPolicy
from tailrace.server.app import RoutedApp


def test_large_bodies_are_refused_while_too_many_are_arriving(monkeypatch):
    async def count(exchange):
        await exchange.reply_json(len(await exchange.read_body()))

    async def begin(size, is_whole):
        """Its inbox and its outbox, once the application waits or is done."""
        inbox, outbox = asyncio.Queue(), asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": bytes(size), "more_body": not is_whole})
        scope = {"method": "POST", "path": "/count", "query_string": b"", "headers": []}
        tasks.append(asyncio.create_task(app(scope, inbox.get, outbox.put)))
        await asyncio.sleep(0)
        return inbox, outbox

    async def status_of(size):
        return (await (await begin(size, is_whole=True))[1].get())["status"]

    async def scenario():
        # Each counts twice, and large requests may have seven eighths of the budget.
        slow = [await begin(MAX_BODY_BYTES, False) for _ in range(7)]
        assert all(outbox.empty() for _, outbox in slow)
        assert [await status_of(size) for size in (2**22, 2**16, 2**22)] == [429, 200, 429]
        slow[0][0].put_nowait({"type": "http.disconnect"})
        await tasks[0]
        assert [await status_of(MAX_BODY_BYTES) for _ in range(3)] == [200] * 3

    monkeypatch.setattr(budget, "limit", 16 * MAX_BODY_BYTES + 2 * budget.used)
    app, tasks = RoutedApp([Route("POST", "/count", count)], None, OriginPolicy(set(), set(), "", False)), []
    asyncio.run(scenario())
