"""The bound on request bodies in flight, with each piece arriving in a known order."""

import asyncio

from tailrace.protocols.http import MAX_BODY_BYTES, MAX_HELD_BODY_BYTES, UNCOUNTED_BODY_BYTES, Route
from tailrace.server.routed_app import RoutedApp
from tailrace.server.sites import SitePolicy


def test_large_bodies_are_refused_while_too_many_are_arriving():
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
        slow = [await begin(MAX_BODY_BYTES, False) for _ in range(MAX_HELD_BODY_BYTES // MAX_BODY_BYTES)]
        assert all(outbox.empty() for _, outbox in slow)
        assert [await status_of(size) for size in (2**22, UNCOUNTED_BODY_BYTES, 2**22)] == [429, 200, 429]
        slow[0][0].put_nowait({"type": "http.disconnect"})
        await tasks[0]
        assert [await status_of(MAX_BODY_BYTES) for _ in range(3)] == [200] * 3

    app, tasks = RoutedApp([Route("POST", "/count", count)], None, SitePolicy(set(), set(), "", False)), []
    asyncio.run(scenario())
