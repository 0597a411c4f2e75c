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
from logging.handlers import QueueHandler
from typing import Any, NoReturn

import msgspec

from tailrace.backends import load_backend
from tailrace.backends.interface import Backend
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.engine.channel import Channel
from tailrace.engine.grammars import Grammars
from tailrace.engine.loop import Engine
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
        _obey(calls, engine, channel)
    except BaseException as error:
        logger.exception("The engine's process failed")
        fail(error)


def _obey(calls: queue.SimpleQueue[Any], engine: Engine, channel: Channel) -> NoReturn:
    while True:
        match calls.get():
            case "vocabulary", vocabulary:
                grammars = Grammars(vocabulary)
            case "submit", requests, sources:
                compiled = {id: grammars.compile(source, timeout=None) for id, source in sources.items()}
                engine.submit(
                    [msgspec.structs.replace(each, grammar=compiled.get(each.id)) for each in requests]
                )
            case "abort", ids:
                engine.abort(ids)
            case ("work",):
                channel.send(engine.work())


def _listen(channel: Channel, calls: queue.SimpleQueue[Any], fail: Callable[[BaseException], None]) -> None:
    """However the service ends, even by SIGKILL in the middle of the load, the card's memory is freed."""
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
    main(lambda args: load_backend(Checkpoint.open(args.model, args.revision), args))
