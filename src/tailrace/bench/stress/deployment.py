"""The server under test and the other programs of a run. None outlives its block, or this process."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tailrace.bench.errors import StageError
from tailrace.bench.options import Server, Stress
from tailrace.bench.targets.server import route_url
from tailrace.errors import ConfigError
from tailrace.server.options import API_KEY_VARIABLE

POLL_SECONDS = 0.05

# A subshell kills the whole group once our end of its input closes, as it does when we are killed.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'
_LONGEST_QUOTE = 600

_COMPLETIONS = "/v1/completions"


class Child:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self.log = process, log

    async def wait(self) -> int:
        while (code := self.process.poll()) is None:
            await asyncio.sleep(POLL_SECONDS)
        return code

    def complaint(self) -> str:
        """Its first logged error, or else its last line."""
        lines = self.log.read_text(errors="replace").strip().splitlines()
        telling = [line for line in lines if " ERROR " in line][:1] or lines[-1:]
        return " ".join("".join(telling).split())[:_LONGEST_QUOTE]


@contextmanager
def started(command: Sequence[object], log: Path, env: Mapping[str, str]) -> Iterator[Child]:
    with (
        log.open("wb") as output,
        subprocess.Popen(
            ["sh", "-c", _TETHER, "sh", *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Child(process, log)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


async def run_tool(command: Sequence[object], folder: Path, env: Mapping[str, str]) -> None:
    folder.mkdir()
    with started(command, folder / "log", {"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ, **env}) as tool:
        if code := await tool.wait():
            raise StageError(f"{Path(str(command[0])).name} exited with {code}: {tool.complaint()}")


def find_tool(name: str, given: str | None) -> str:
    """Each has a flag of its name. `make clients` puts them in an environment within ours."""
    if given is not None:
        if found := shutil.which(given):
            return os.path.abspath(found)
        raise ConfigError(f"--{name} is {given!r}, which is no program.")
    if found := shutil.which(name) or shutil.which(name, path=Path(sys.prefix, "clients/bin")):
        return os.path.abspath(found)
    raise ConfigError(
        f"{name} was not found. Install it in an environment of its own, and give its path to --{name}. "
        "In a checkout, `make clients` installs it."
    )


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
    env = {name: value for name, value in os.environ.items() if name != API_KEY_VARIABLE}
    command = [sys.executable, "-m", "tailrace", "serve", options.model, "--port=0"]
    command += ["--grpc_port=0"] * (options.mix.protocols != ("http",) or options.overload_duration > 0)
    # Last, since its log is where we learn its ports.
    command += [*options.serve_flags, "--set=log_level=info"]
    env |= {API_KEY_VARIABLE: options.api_key} if options.api_key else {}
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
