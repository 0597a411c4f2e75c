import queue
import threading
from types import SimpleNamespace

from tailrace.engine import SequenceRequest
from tailrace.engine.grammars import Grammars
from tailrace.engine.process import EngineWorker
from tests.engine.test_grammars import LETTERS


def test_a_compilation_holds_up_no_other_call_and_loses_no_abort(monkeypatch):
    build, release = Grammars._build, threading.Event()
    monkeypatch.setattr(Grammars, "_build", lambda *args: release.wait(60) and build(*args))
    worker, seen = EngineWorker(None), queue.SimpleQueue()
    worker.engine = SimpleNamespace(
        submit=lambda requests: seen.put(
            {each.id: each.grammar and each.grammar.source for each in requests}
        ),
        abort=seen.put,
    )

    def submit(*ids, source=None):
        requests = [SequenceRequest(id=id, prompt=[0], max_tokens=1) for id in ids]
        worker.submit(requests, dict.fromkeys(ids, source) if source else {})

    def next_two():
        return [seen.get(timeout=10), seen.get(timeout=10)]

    source = 'start: "a"'
    try:
        worker.set_vocabulary(LETTERS)
        submit(1, 2, source=source)
        submit(3)
        worker.abort([2])
        assert next_two() == [{3: None}, [2]]
    finally:
        release.set()
    assert next_two() == [{1: source, 2: source}, [2]]
    submit(4, source=source)  # Cached, so it keeps its place in line.
    submit(5)
    assert next_two() == [{4: source}, {5: None}]
