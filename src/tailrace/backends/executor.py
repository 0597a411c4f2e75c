"""An executor calls methods of workers that run elsewhere: an engine in a child process, or a model's ranks.

`Executor` has the RPC and the handling of failures. A subclass adds only the transport: `ProcessExecutor`
for child processes, and `ranks.actors.RayExecutor` for Ray actors.
"""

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
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, TypeVarTuple

import msgspec

from tailrace.backends.interface import Adapter, Backend
from tailrace.backends.rpc import Call, Channel, Crash, Reply, WorkerContext, pickled
from tailrace.errors import ConfigError, EngineError, UnavailableError

if TYPE_CHECKING:
    from tailrace.checkpoint.lora import Updates

Worker = TypeVar("Worker", covariant=True)
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# A rank's death breaks the others' collectives, and their errors may arrive before the news of it.
_CAUSE_SECONDS = 2
# A process that holds much memory closes its socket well before it has an exit status.
_EXIT_SECONDS = 10
_PROGRAM = "import sys; from tailrace.backends.rpc import run_worker; run_worker(*map(int, sys.argv[1:]))"

_adapter_numbers = itertools.count()


class _PendingCall(NamedTuple):
    future: Future[Any]
    values: dict[int, object] | None
    """The replies so far, by rank. None if the call went to one worker."""


class Executor(ABC, Generic[Worker]):
    """Every worker gets the calls in the same order, and runs them one at a time.

    Every method is safe from any thread and from a finalizer, and only `close` blocks. If one worker crashes
    or dies, all are killed, and every open or later call fails with the cause.
    """

    def __init__(self, names: Sequence[str]) -> None:
        """Each worker's name begins the messages about it."""
        self.names = names
        self.on_report: Callable[[Any], None] = lambda report: None
        """Runs on the thread that reads the worker's messages."""
        self._outbox: queue.SimpleQueue[tuple[int | None, Call] | None] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._pending: dict[int, _PendingCall] = {}
        self._error: BaseException | None = None
        self._on_death: Callable[[BaseException], None] | None = None
        self._readers: list[threading.Thread] = []
        # Reentrant: a finalizer may call or close from inside any allocation.
        self._lock, self._ending = threading.RLock(), threading.RLock()

    def collective_rpc(
        self, method: Callable[[Worker, *Arguments], Result], *arguments: *Arguments
    ) -> Future[list[Result]]:
        """Each worker's result, by rank. It fails with the first error, since the others may never reply."""
        return self._request(None, method, arguments)

    def rpc(
        self, rank: int, method: Callable[[Worker, *Arguments], Result], *arguments: *Arguments
    ) -> Future[Result]:
        return self._request(rank, method, arguments)

    def notify(
        self, method: Callable[[Worker, *Arguments], None], *arguments: *Arguments, rank: int | None = None
    ) -> None:
        """A call with no reply, by default to all workers. An error in it is a crash."""
        if self._error is None:
            self._outbox.put((rank, Call(None, method, arguments)))

    def watch(self, on_death: Callable[[BaseException], None]) -> None:
        """Calls back once, from another thread, if a worker crashes or dies before `close`."""
        with self._ending:
            self._on_death = on_death
            if self._error is not None:
                threading.Thread(target=on_death, args=(self._error,), daemon=True).start()

    def close(self, timeout: float | None = None) -> bool:
        """Kills the workers, which hold nothing that must be saved. True once they have ended."""
        with self._ending:
            self._end(UnavailableError("The engine has stopped."))
        self._fail_pending()
        for reader in self._readers:
            if reader is not threading.current_thread():
                reader.join(timeout)
        return not any(reader.is_alive() for reader in self._readers)

    @abstractmethod
    def _transmit(self, rank: int, call: bytes) -> None: ...

    @abstractmethod
    def _receive(self, rank: int) -> object:
        """Waits for the worker's next message. Raises EOFError once the worker is gone."""

    @abstractmethod
    def _cause_of_death(self) -> EngineError | None:
        """None if no worker is known to be dead yet."""

    @abstractmethod
    def _kill(self) -> None:
        """Of all workers. It also ends every wait in `_receive`."""

    def _release(self, rank: int) -> None:
        """Waits for a killed worker to end, and frees what is kept for it."""

    def _start_threads(self) -> None:
        threading.Thread(target=self._write, name="tailrace-rpc-writer", daemon=True).start()
        for rank in range(len(self.names)):
            reader = threading.Thread(target=self._read, args=[rank], name="tailrace-rpc-reader", daemon=True)
            reader.start()
            self._readers.append(reader)

    def _request(
        self, rank: int | None, method: Callable[..., object], arguments: tuple[object, ...]
    ) -> Future[Any]:
        number, future = next(self._numbers), Future[Any]()
        future.set_running_or_notify_cancel()  # The call runs even if its caller leaves.
        with self._lock:
            self._pending[number] = _PendingCall(future, {} if rank is None else None)
        if self._error is None:
            self._outbox.put((rank, Call(number, method, arguments)))
        else:
            self._fail_pending()
        return future

    def _write(self) -> None:
        try:
            while (entry := self._outbox.get()) is not None and self._error is None:
                data = pickled(entry[1])
                for rank in range(len(self.names)) if entry[0] is None else [entry[0]]:
                    self._transmit(rank, data)
                del entry, data  # The call may be all that keeps an adapter alive.
        except BaseException as error:
            self._fail(error)

    def _read(self, rank: int) -> None:
        try:
            while self._error is None:
                self._handle(rank, self._receive(rank))
        except EOFError:
            self._fail(EngineError(f"{self.names[rank]} has hung up."), _EXIT_SECONDS)
        except BaseException as error:
            self._fail(error)
        finally:
            self._release(rank)

    def _handle(self, rank: int, message: object) -> None:
        match message:
            case msgspec.Struct():
                self.on_report(message)
            case Reply():
                self._settle(rank, message)
            case Crash(error):
                may_be_secondary = len(self.names) > 1 and isinstance(error, EngineError)
                self._fail(error, _CAUSE_SECONDS * may_be_secondary)
            case logging.LogRecord():
                if len(self.names) > 1:
                    message.msg = f"{self.names[rank]}: {message.msg}"
                if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    logger.handle(message)

    def _settle(self, rank: int, reply: Reply) -> None:
        with self._lock:
            if (pending := self._pending.pop(reply.number, None)) is None:  # It has failed already.
                return
            value = reply.value
            if reply.error is None and (values := pending.values) is not None:
                values[rank] = value
                if len(values) < len(self.names):
                    self._pending[reply.number] = pending
                    return
                value = [values[each] for each in sorted(values)]
        if reply.error is None:
            pending.future.set_result(value)
        else:
            pending.future.set_exception(reply.error)

    def _fail(self, error: BaseException, seconds: float = 0) -> None:
        """If a worker is found dead within `seconds`, that is reported as the cause instead."""
        with self._ending:
            if self._error is not None:
                return
            deadline, death = time.monotonic() + seconds, None
            while time.monotonic() < deadline and (death := self._cause_of_death()) is None:
                time.sleep(0.01)
            self._end(error := death or error)
            on_death = self._on_death
        try:
            if on_death is not None:
                on_death(error)
        finally:
            self._fail_pending()

    def _end(self, error: BaseException) -> None:
        was_running, self._error = self._error is None, error
        if was_running:
            self._outbox.put(None)
            self._kill()

    def _fail_pending(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, {}
        for future, _ in pending.values():
            future.set_exception(self._error)


class ProcessExecutor(Executor[Worker]):
    """Each worker is a child process, which ends when this process does."""

    def __init__(
        self,
        build: Callable[[WorkerContext], Worker],
        names: Sequence[str],
        *,
        files: Sequence[int] = (),
        environment: Mapping[str, str] = {},
        report_type: type[msgspec.Struct] | None = None,
    ) -> None:
        """`build` runs in each child, which inherits the descriptors in `files`."""
        super().__init__(names)
        self.processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            for rank, name in enumerate(names):
                near, far = socket.socketpair()
                self._channels.append(Channel(near, report_type))
                with far:
                    self._spawn([far.fileno(), *files], {**os.environ, **environment, "PYTHONPATH": path})
                self._channels[rank].send((build, rank, name))
        except BaseException:
            self._kill()
            for rank in range(len(self.processes)):
                self._release(rank)
            raise
        self._start_threads()

    def _spawn(self, descriptors: list[int], environment: dict[str, str]) -> None:
        command = [sys.executable, "-P", "-c", _PROGRAM, *map(str, [os.getpid(), *descriptors])]
        self.processes.append(
            subprocess.Popen(
                command, pass_fds=descriptors, stdin=subprocess.DEVNULL, env=environment, process_group=0
            )
        )

    def _transmit(self, rank: int, call: bytes) -> None:
        self._channels[rank].send_bytes(call)

    def _receive(self, rank: int) -> object:
        return self._channels[rank].receive()

    def _cause_of_death(self) -> EngineError | None:
        for name, process in zip(self.names, self.processes, strict=True):
            if (code := process.poll()) == -signal.SIGKILL:
                return EngineError(f"{name} was ended by SIGKILL. The host may have run out of memory.")
            if code is not None:
                return EngineError(f"{name} ended with status {code}.")
        return None

    def _kill(self) -> None:
        for process in self.processes:
            process.kill()
        for channel in self._channels:
            channel.hang_up()

    def _release(self, rank: int) -> None:
        self.processes[rank].wait()
        self._channels[rank].close()


class BackendWorker:
    """A worker that owns a backend. The adapters that it is sent have a number in place of their weights."""

    backend: Backend

    def __init__(self) -> None:
        self._adapters: dict[int, Adapter] = {}

    def load_adapter(self, number: int, key: bytes, updates: "Updates") -> None:
        try:
            self._adapters[number] = self.backend.load_adapter(key, updates)
        except MemoryError as error:
            raise ConfigError(str(error)) from None

    def drop_adapter(self, number: int) -> None:
        self._adapters.pop(number, None)

    def local_adapter(self, adapter: Adapter | None) -> Adapter | None:
        return None if adapter is None else self._adapters[adapter.weights]


def load_remote_adapter(executor: Executor[BackendWorker], key: bytes, updates: "Updates") -> Adapter:
    """The workers keep the weights for as long as the returned adapter lives."""
    adapter = Adapter(key, number := next(_adapter_numbers))
    # This comes before the wait, which Ctrl-C or one rank's refusal may end.
    weakref.finalize(adapter, executor.notify, BackendWorker.drop_adapter, number).atexit = False
    executor.collective_rpc(BackendWorker.load_adapter, number, key, updates).result()
    return adapter
