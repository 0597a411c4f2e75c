"""The program of a rank that is a child process. It lives exactly as long as its parent wants it."""

import logging
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from tailrace.backends.ranks.crew import CAUSE_SECONDS, Failure
from tailrace.backends.ranks.lifeline import wait_for_hang_up


def main(parent: int, descriptor: int, meeting: int, number: int) -> NoReturn:
    # These are often sent to every process of a service, and it is the parent that decides when to stop.
    for each in signal.SIGINT, signal.SIGTERM:
        signal.signal(each, signal.SIG_IGN)
    threading.Thread(target=_follow, args=(parent, descriptor), daemon=True).start()
    logging.basicConfig(format=f"Rank {number}: %(message)s")

    # It takes seconds, in which the parent may go.
    from torch.distributed import FileStore  # type: ignore[attr-defined]

    from tailrace.backends.ranks.rank import Rank

    rank = Rank(number, lambda size: FileStore(f"/dev/fd/{meeting}", size), shares_gpus=True)
    connection = Connection(descriptor)
    with suppress(EOFError, OSError):
        while not isinstance(answer := rank.obey(connection.recv_bytes()), Failure):
            if answer is not None:
                connection.send_bytes(pickle.dumps(answer))
        connection.send_bytes(pickle.dumps(answer))
        # To end now would break the others' exchanges, and their errors could hide this one. But the parent
        # may be stuck in a write to one of them, and then only this rank's end frees it.
        time.sleep(5 * CAUSE_SECONDS)
        logging.error("%s", answer.error)
        os._exit(1)
    os._exit(0)


def _follow(parent: int, descriptor: int) -> NoReturn:
    """Even during a load or an exchange. A fork of the parent can keep the socket open after its death."""
    while os.getppid() == parent and not wait_for_hang_up([descriptor], 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
