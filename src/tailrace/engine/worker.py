"""The far side of `EngineProcess`: loads a backend, and runs an engine on it for as long as it is wanted."""

import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from logging.handlers import QueueHandler
from typing import Any, NoReturn

import msgspec

from tailrace.backends import load_backend, open_checkpoint
from tailrace.backends.interface import Adapter, Backend
from tailrace.config import LlmArgs
from tailrace.engine.channel import Channel
from tailrace.engine.grammars import Grammars
from tailrace.engine.loop import Engine
from tailrace.engine.messages import AdapterOutcome, ErrandOutcome, SequenceRequest
from tailrace.errors import EngineError, TailraceError

logger = logging.getLogger("tailrace.engine")


class _LogForwarder(QueueHandler):
    def __init__(self, channel: Channel) -> None:
        super().__init__(queue.SimpleQueue())
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send(record)


def main(load: Callable[[LlmArgs], Backend]) -> NoReturn:
    """The last argument is the socket's descriptor."""
    # These are often sent to a whole group, and it is the service that decides when to stop.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    channel = Channel(socket.socket(fileno=int(sys.argv[-1])))
    logging.getLogger("tailrace").addHandler(_LogForwarder(channel))
    logging.getLogger("tailrace").setLevel(logging.DEBUG)

    def fail(error: BaseException) -> NoReturn:
        # A class from elsewhere might not unpickle, or might make the service import torch.
        is_ours = isinstance(error, TailraceError) and type(error).__module__.startswith("tailrace.")
        channel.send(error if is_ours else EngineError(repr(error)))
        os._exit(1)

    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, calls, fail), daemon=True).start()
    parent, args = calls.get()
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    try:
        backend = load(args)
    except BaseException as error:
        if not isinstance(error, TailraceError):
            logger.exception("The load failed")
        fail(error)
    gc.freeze()  # A full collection would walk all of torch, in the middle of a step.
    channel.send(backend.info)
    engine = Engine(backend, args, channel.send, fail)
    try:
        _obey(calls, engine, channel, backend)
    except BaseException as error:
        logger.exception("The engine's process failed")
        fail(error)


def _obey(calls: queue.SimpleQueue[Any], engine: Engine, channel: Channel, backend: Any) -> NoReturn:
    adapters: dict[int, Adapter] = {}
    compiling: dict[int, bool] = {}  # by id, whether it has been aborted meanwhile
    while True:
        requests: list[SequenceRequest] = []  # Lets go of the last ones, and so of their adapters.
        match _with_adapters(calls.get(), adapters):
            case "load_adapter", number, key, updates:
                try:
                    adapters[number] = backend.load_adapter(key, updates)
                    channel.send(AdapterOutcome(number))
                except (TailraceError, MemoryError) as error:
                    channel.send(AdapterOutcome(number, str(error)))
                del updates
            case "drop_adapter", number:
                adapters.pop(number, None)
            case "vocabulary", vocabulary:
                grammars = Grammars(vocabulary)
            case "submit", requests, sources if not sources:
                engine.submit(requests)
            case "submit", requests, sources if all(map(grammars.has, sources.values())):
                engine.submit(_with_grammars(grammars, requests, sources))
            case "submit", requests, sources:
                compiling.update((each.id, False) for each in requests)
                threading.Thread(
                    target=_compile, args=(calls, grammars, requests, sources), daemon=True
                ).start()
            case "compiled", requests:
                # Aborted ones go in too: the service takes the engine for busy until it has had them all.
                engine.submit(requests)
                engine.abort([each.id for each in requests if compiling.pop(each.id)])
            case "abort", ids:
                compiling.update((id, True) for id in ids if id in compiling)
                engine.abort(ids)
            case ("watch_blocks",):
                engine.watch_blocks()
            case "errand", number, method, arguments:
                engine.run_errand(method, *arguments).add_done_callback(partial(_tell, channel, number))
                del arguments
            case ("work",):
                channel.send(engine.work())
            case "failed", error:
                raise error


def _tell(channel: Channel, number: int, outcome: Future[Any]) -> None:
    if outcome.exception() is None:  # Or the engine has ended, and this process with it.
        channel.send(ErrandOutcome(number, outcome.result()))


def _with_adapters(call: Any, adapters: dict[int, Adapter]) -> Any:
    """Requests come with only the number of their adapter."""
    if call[0] == "submit":
        for place, each in enumerate(call[1]):
            if each.adapter is not None:
                call[1][place] = msgspec.structs.replace(each, adapter=adapters[each.adapter.weights])
    return call


def _compile(
    calls: queue.SimpleQueue[Any],
    grammars: Grammars,
    requests: list[SequenceRequest],
    sources: dict[int, str],
) -> None:
    try:
        calls.put(("compiled", _with_grammars(grammars, requests, sources)))
    except BaseException as error:
        calls.put(("failed", error))


def _with_grammars(
    grammars: Grammars, requests: list[SequenceRequest], sources: dict[int, str]
) -> list[SequenceRequest]:
    by_source = {source: grammars.compile(source, timeout=None) for source in set(sources.values())}
    compiled = {id: by_source[source] for id, source in sources.items()}
    return [msgspec.structs.replace(each, grammar=compiled.get(each.id)) for each in requests]


def _listen(channel: Channel, calls: queue.SimpleQueue[Any], fail: Callable[[BaseException], None]) -> None:
    """However the service ends, even by SIGKILL in the middle of the load, the GPU's memory is freed."""
    try:
        while True:
            calls.put(channel.receive())
    except EOFError:
        os._exit(0)
    except BaseException as error:
        fail(error)


def _follow(parent: int) -> None:
    """A fork of the parent can keep the socket open after the parent has died."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    main(lambda args: load_backend(open_checkpoint(args), args))
