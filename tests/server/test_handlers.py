"""Which requests leave the event loop, and what a stream says while it waits."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from tailrace.protocols import handlers
from tailrace.protocols.http import ClientLeftError, Exchange


def handle(body, make_reply, send=None):
    incoming = [{"type": "http.request", "body": body}]

    async def receive():
        return incoming.pop() if incoming else await asyncio.Future()

    service = SimpleNamespace(submit=lambda _: None, abort=lambda _: None, close=lambda _: None)
    models = SimpleNamespace(find=lambda _: SimpleNamespace(name="m", adapter=None, get=lambda: service))
    exchange = Exchange({"method": "POST", "path": "/", "query_string": b"", "headers": []}, receive, send)
    with pytest.raises(ClientLeftError):
        asyncio.run(handlers.generate(models, make_reply, exchange))


@pytest.mark.parametrize(
    ("body", "thread"),
    [
        (b'{"prompt": "the tools"}', "MainThread"),
        (b'{"prompt": "%b"}' % (b"a" * 5000), "tailrace-text"),
        (b'{"tools": []}', "tailrace-grammar"),
        (b'{"\\u0074ools": []}', "tailrace-grammar"),
        (b'{"response_format": {}}', "tailrace-grammar"),
        (b'{"text": {"format": {}}}', "tailrace-grammar"),
        (b'{"guided_regex": "a"}', "tailrace-grammar"),
        (b'{"structured_outputs": {}}', "tailrace-grammar"),
    ],
    ids=range(8),
)
def test_only_a_small_plain_request_is_read_on_the_event_loop(body, thread):
    def make_reply(*_):
        assert threading.current_thread().name.startswith(thread)
        raise ClientLeftError

    handle(body, make_reply)


def test_a_waiting_stream_is_kept_alive(monkeypatch):
    monkeypatch.setattr(handlers, "KEEP_ALIVE_SECONDS", 0.001)
    reply = SimpleNamespace(
        generation=SimpleNamespace(streaming=True, finished=False),
        reader=SimpleNamespace(wait_async=asyncio.Future),
        error_events=None,
        waiting_events=lambda: b"ping",
    )
    sent = []

    async def send(message):
        sent.append(message.get("body"))
        if len(sent) == 4:
            raise ClientLeftError

    handle(b"{}", lambda *_: reply, send)
    assert sent == [None, b"ping", b"ping", b"ping"]
