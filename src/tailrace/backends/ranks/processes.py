"""Ranks as child processes on this machine."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from tailrace.backends.plain_pickle import pickled
from tailrace.backends.ranks.crew import CAUSE_SECONDS, Failure
from tailrace.backends.ranks.lifeline import wait_for_hang_up
from tailrace.errors import EngineError

# Whatever the caller's environment says, nothing that these ranks open can be reached from elsewhere.
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class Processes:
    kind = "processes"

    def __init__(self, count: int) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._watcher: threading.Thread | None = None
        self._first_death: EngineError | None = None
        self._is_closing = False
        try:
            # The ranks meet in a file with no name, which no port exposes and no kill can leave behind.
            with tempfile.TemporaryFile() as meeting:
                for rank in range(count):
                    self._spawn(rank, meeting.fileno())
        except BaseException:
            self.close()
            raise

    def tell(self, call: tuple[Any, ...]) -> None:
        data = pickled(call)
        for connection in self._connections:
            with suppress(OSError):  # `ask` finds out why.
                connection.send_bytes(data)

    def ask(self, call: tuple[Any, ...]) -> list[Any]:
        self.tell(call)
        answers: dict[Connection, Any] = {}
        while waiting := [each for each in self._connections if each not in answers]:
            for connection in cast(list[Connection], wait(waiting)):
                try:
                    answers[connection] = answer = pickle.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    raise self._death() or EngineError("A rank has hung up.") from None
                if isinstance(answer, Failure):
                    raise (isinstance(answer.error, EngineError) and self._death()) or answer.error
        return [answers[each] for each in self._connections]

    def watch(self, on_death: Callable[[EngineError], None]) -> None:
        def run() -> None:
            wait_for_hang_up([each.fileno() for each in self._connections])
            self._first_death = self._death() or EngineError("A rank has hung up.")
            if not self._is_closing:
                on_death(self._first_death)
            self._kill()  # The engine may be waiting for one that waits for the dead one.

        self._watcher = threading.Thread(target=run, name="tailrace-ranks", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._is_closing = True
        self._kill()
        for process in self._processes:
            process.wait()
        if self._watcher is not None:
            self._watcher.join(CAUSE_SECONDS)
        for connection in self._connections:
            connection.close()

    def _kill(self) -> None:
        """A rank holds nothing that must be saved, and may be waiting in an exchange that will never end."""
        for process in self._processes:
            process.kill()

    def _spawn(self, rank: int, meeting: int) -> None:
        near, far = socket.socketpair()
        self._connections.append(Connection(near.detach()))
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with far:
            numbers = map(str, (os.getpid(), far.fileno(), meeting, rank))
            self._processes.append(
                subprocess.Popen(
                    [sys.executable, "-P", "-m", "tailrace.backends.ranks.child", *numbers],
                    pass_fds=[far.fileno(), meeting],
                    stdin=subprocess.DEVNULL,
                    env=os.environ | path | _ON_LOOPBACK,
                    process_group=0,
                )
            )

    def _death(self) -> EngineError | None:
        deadline = time.monotonic() + CAUSE_SECONDS
        while time.monotonic() < deadline:
            codes = [each.poll() for each in self._processes]
            if self._first_death is not None:  # The others' are our own doing.
                return self._first_death
            for rank, code in enumerate(codes):
                if code == -signal.SIGKILL:
                    return EngineError(
                        f"Rank {rank} was ended by SIGKILL. The host may have run out of memory."
                    )
                if code is not None:
                    return EngineError(f"Rank {rank} ended with status {code}.")
            time.sleep(0.01)
        return None
