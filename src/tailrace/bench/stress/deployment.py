"""The server under test: where it is, and how one is started and stopped."""

import asyncio
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tailrace.bench.errors import StageError
from tailrace.bench.options import Server
from tailrace.bench.stress.children import POLL_SECONDS, Child, started
from tailrace.bench.stress.options import Stress
from tailrace.bench.targets.server import route_url
from tailrace.errors import ConfigError

_KEY_VARIABLE = "TAILRACE_API_KEY"
_COMPLETIONS = "/v1/completions"


class Deployment(NamedTuple):
    root: str
    """Its URL, to which /health and /v1/completions are added."""
    grpc_address: str | None
    model: str
    api_key: str | None

    @property
    def credentials(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}


def at_url(options: Stress, url: str) -> Deployment:
    if not (route := route_url(Server(url=url, model=options.model))).endswith(_COMPLETIONS):
        raise ConfigError("--url must be the server's root or end in /v1, and have no query.")
    return Deployment(route.removesuffix(_COMPLETIONS), options.grpc_address, options.model, options.api_key)


@contextmanager
def launched(options: Stress, folder: Path) -> Iterator[Child]:
    env = {name: value for name, value in os.environ.items() if name != _KEY_VARIABLE}
    command = [sys.executable, "-m", "tailrace", "serve", options.model, "--port=0"]
    command += ["--grpc_port=0"] * (options.mix.protocols != ("http",) or options.overload_duration > 0)
    # Last, since its log is where we learn its ports.
    command += [*options.serve_flags, "--set=log_level=info"]
    env |= {_KEY_VARIABLE: options.api_key} if options.api_key else {}
    with started(command, folder / "server.log", env) as server:
        yield server


async def once_serving(server: Child, options: Stress) -> Deployment:
    while "INFO Serving " not in (log := server.log.read_text(errors="replace")):
        if server.process.poll() is not None:
            raise StageError(f"The server did not start: {server.complaint()}")
        await asyncio.sleep(POLL_SECONDS)
    if not (found := re.search(r"Listening on (http://[^\s,]+)(?: and grpc://([^\s,]+))?", log)):
        raise StageError("The server must speak plain HTTP. For any other, start it yourself and give --url.")
    return Deployment(found[1], found[2], "", options.api_key)


async def stop(server: Child) -> None:
    server.process.terminate()
    if code := await server.wait():
        raise StageError(f"After SIGTERM the server exited with {code}: {server.complaint()}")
