import queue
import threading
from types import SimpleNamespace

import pytest

from tailrace.engine import SequenceRequest, worker
from tailrace.engine.grammars import Grammars
from tests.engine.test_grammars import LETTERS


def test_a_compilation_holds_up_no_other_call_and_loses_no_abort(monkeypatch):
    build, release = Grammars._build, threading.Event()
    monkeypatch.setattr(Grammars, "_build", lambda *args: release.wait(60) and build(*args))
    calls, seen = queue.SimpleQueue(), queue.SimpleQueue()
    engine = SimpleNamespace(
        submit=lambda requests: seen.put(
            {each.id: each.grammar and each.grammar.source for each in requests}
        ),
        abort=seen.put,
    )

    def obey():
        with pytest.raises(EOFError):
            worker._obey(calls, engine, None, None)

    def submit(*ids, source=None):
        requests = [SequenceRequest(id=id, prompt=[0], max_tokens=1) for id in ids]
        calls.put(("submit", requests, dict.fromkeys(ids, source) if source else {}))

    def next_two():
        return [seen.get(timeout=10), seen.get(timeout=10)]

    (thread := threading.Thread(target=obey)).start()
    source = 'start: "a"'
    try:
        calls.put(("vocabulary", LETTERS))
        submit(1, 2, source=source)
        submit(3)
        calls.put(("abort", [2]))
        assert next_two() == [{3: None}, [2]]
        release.set()
        assert next_two() == [{1: source, 2: source}, [2]]
        submit(4, source=source)  # Cached, so it keeps its place in line.
        submit(5)
        assert next_two() == [{4: source}, {5: None}]
    finally:
        release.set()
        calls.put(("failed", EOFError()))
        thread.join()
