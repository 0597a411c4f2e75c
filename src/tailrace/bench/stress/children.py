"""The programs that a run starts. None outlives its block, or this process."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tailrace.bench.errors import StageError
from tailrace.errors import ConfigError

POLL_SECONDS = 0.05

# A subshell kills the whole group once our end of its input closes, as it does when we are killed.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'
_LONGEST_QUOTE = 600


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
