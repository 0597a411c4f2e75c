"""An engine in a process of its own, where HTTP and detokenizing cannot keep it waiting for the GIL."""

import itertools
import logging
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import msgspec

from tailrace.backends.interface import Adapter, BackendInfo, Work
from tailrace.config import LlmArgs
from tailrace.engine.channel import Channel
from tailrace.engine.errands import Errands
from tailrace.engine.messages import AdapterOutcome, ErrandOutcome, SequenceRequest, StepReport
from tailrace.errors import ConfigError, EngineError, UnavailableError

if TYPE_CHECKING:
    from tailrace.checkpoint.lora.adapter import Updates

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 10
# With this much unread, the engine waits: some tens of steps. Stop strings and disconnects lag by as many.
_UNREAD_BYTES = 16384


class EngineProcess:
    """Loads the model when made. After `start` it is used as `Engine` is, but an abort comes late."""

    def __init__(self, args: LlmArgs) -> None:
        near, far = socket.socketpair()
        with far:
            far.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNREAD_BYTES)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tailrace.engine.worker", str(far.fileno())],
                pass_fds=[far.fileno()],
                stdin=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,
            )
        self._channel = Channel(near)
        # Reentrant, as finalizers need, and no caller waits for the socket.
        self._calls: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[AdapterOutcome | None] = queue.SimpleQueue()
        self._errands = Errands()
        self._counting = threading.RLock()
        self._submitted = 0
        self._adapter_numbers = itertools.count()
        self._has_sent_vocabulary = False
        self._busy_since: float | None = None
        self._stopping = False
        try:
            self._channel.send((os.getpid(), args))
            self.info: BackendInfo = self._receive()
        except BaseException:
            self.close()
            raise

    def start(
        self, on_report: Callable[[StepReport], None], on_failure: Callable[[BaseException], None]
    ) -> Self:
        self._reader = threading.Thread(
            target=self._read, args=(on_report, on_failure), name="tailrace-reports", daemon=True
        )
        self._reader.start()
        threading.Thread(target=self._write, name="tailrace-calls", daemon=True).start()
        return self

    def load_adapter(self, key: bytes, updates: "Updates") -> Adapter:
        """One at a time. Here its weights are a number;
        the other end keeps the real ones while this lives."""
        adapter = Adapter(key, next(self._adapter_numbers))
        # Before the wait, which Ctrl-C may end. That also leaves an outcome for the next load to pass over.
        weakref.finalize(adapter, self._calls.put, ("drop_adapter", adapter.weights)).atexit = False
        call = "load_adapter", adapter.weights, key, updates
        next_outcome: Callable[[], AdapterOutcome | None]
        if hasattr(self, "_reader"):
            self._calls.put(call)
            next_outcome = self._outcomes.get
        else:
            self._channel.send(call)
            next_outcome = self._receive
        while (outcome := next_outcome()) is not None and outcome.number != adapter.weights:
            pass
        if outcome is None:
            self._outcomes.put(None)
            raise UnavailableError("The engine has stopped.")
        if outcome.refusal is not None:
            raise ConfigError(outcome.refusal)
        return adapter

    def submit(self, requests: Iterable[SequenceRequest]) -> None:
        if batch := list(requests):
            with self._counting:
                self._submitted += len(batch)
                self._busy_since = self._busy_since or time.monotonic()
                # A compiled grammar cannot travel, so the other end compiles its source again.
                sources = {}
                for place, each in enumerate(batch):
                    if each.grammar is None:
                        continue
                    if not self._has_sent_vocabulary:
                        self._has_sent_vocabulary = True
                        self._calls.put(("vocabulary", each.grammar.vocabulary))
                    sources[each.id] = each.grammar.source
                    batch[place] = msgspec.structs.replace(each, grammar=None)
                self._calls.put(("submit", batch, sources))

    def abort(self, ids: Iterable[int]) -> None:
        self._calls.put(("abort", list(ids)))

    def watch_blocks(self) -> None:
        self._calls.put(("watch_blocks",))

    def run_errand(self, method: Callable[..., Any], *arguments: object) -> Future[Any]:
        number, outcome = self._errands.open()
        self._calls.put(("errand", number, method, arguments))
        return outcome

    def work(self) -> Work:
        self._calls.put(("work",))
        if (work := self._answers.get()) is None:
            self._answers.put(None)
            raise UnavailableError("The engine has stopped.")
        return work

    @property
    def step_seconds(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def shutdown(self, timeout: float | None = None) -> bool:
        self._stopping = True
        self._channel.hang_up()
        if threading.current_thread() is not self._reader:
            self._reader.join(timeout)
        return not self._reader.is_alive()

    def close(self) -> None:
        """Ends a process that was not started, or whose reports have ended."""
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _receive(self) -> Any:
        """The next message that is no log record. Raises the error that the process ended with."""
        try:
            while isinstance(message := self._channel.receive(), logging.LogRecord):
                if (own_logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    own_logger.handle(message)
        except EOFError:
            raise EngineError(self._cause_of_end()) from None
        if isinstance(message, BaseException):
            raise message
        return message

    def _cause_of_end(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            code = self._process.wait(0 if self._stopping else _EXIT_SECONDS)
            if code == -signal.SIGKILL:
                return "The engine's process was ended by SIGKILL. The host may have run out of memory."
            return f"The engine's process ended with status {code}."
        return "The engine's process has hung up."

    def _read(
        self, on_report: Callable[[StepReport], None], on_failure: Callable[[BaseException], None]
    ) -> None:
        try:
            while True:
                message = self._receive()
                if isinstance(message, Work):
                    self._answers.put(message)
                    continue
                if isinstance(message, AdapterOutcome):
                    self._outcomes.put(message)
                    continue
                if isinstance(message, ErrandOutcome):
                    self._errands.settle(message.number, message.value)
                    continue
                with self._counting:
                    self._busy_since = None if message.settled == self._submitted else time.monotonic()
                on_report(message)
        except BaseException as error:
            if not self._stopping:
                logger.error("The engine failed: %s", error, exc_info=not isinstance(error, EngineError))
                on_failure(error)
        finally:
            self._busy_since = None
            self._calls.put(None)
            self._answers.put(None)
            self._outcomes.put(None)
            self._errands.close()
            self.close()

    def _write(self) -> None:
        try:
            while (call := self._calls.get()) is not None:
                self._channel.send(call)
                del call  # It may be all that keeps an adapter.
        finally:
            self._channel.hang_up()  # After an error here, open requests must fail and not wait.
