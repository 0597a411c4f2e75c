"""A real Ray cluster on this host: each node is a `ray start` with a loopback address of its own."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.namespace import require_no_route

ROOT = Path(__file__).parents[1]
HOSTS = ("127.0.0.2", "127.0.0.3")

_START_SECONDS = 200
# Unless it is told these, a node waits 15 s for its agents to pick them, and then dies.
_AGENT_PORTS = ("dashboard-agent-listen", "dashboard-agent-grpc", "metrics-export", "runtime-env-agent")
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray reports even that reports are off.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_DEDUP_LOGS": "0",
}
# On a busy host, a node that is slow to start or to answer must not be taken for dead.
_PATIENT = {
    "RAY_raylet_start_wait_time_s": "180",
    "RAY_agent_register_timeout_ms": "180000",
    "RAY_worker_register_timeout_seconds": "180",
    "RAY_health_check_failure_threshold": "30",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class RayCluster(NamedTuple):
    env: dict[str, str]
    """What a process needs to join it, with RAY_ADDRESS."""
    nodes: list[psutil.Process]
    """Each one's `ray start`, the head first. Its actors are among its descendants."""

    def actors(self, title: str) -> list[list[psutil.Process]]:
        """For each node, the living actors that have `title` in their process title."""
        return [[each for each in node.children(recursive=True) if _is(each, title)] for node in self.nodes]


@contextmanager
def ray_cluster(cpus: int = 2, cores: Sequence[int] = ()) -> Iterator[RayCluster]:
    """Two nodes that each offer `cpus`. With `cores`, each is pinned to one of them."""
    require_no_route()
    address = f"{HOSTS[0]}:6379"
    # The path is short because Ray keeps its sockets there.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder,
        ExitStack() as stop,
    ):
        env = {**_QUIET, **_PATIENT, "RAY_ADDRESS": address, "RAY_TMPDIR": folder}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        # Without this file in its home, the head asks the clouds' metadata services where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        home = {"HOME": folder, "XDG_CACHE_HOME": cache}
        nodes = []
        for index, host in enumerate(HOSTS):
            head = ["--head", "--include-dashboard=false", "--no-monitor"]
            command = [
                *(["taskset", "--cpu-list", str(cores[index])] if cores else []),
                *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"),
                *([f"--address={address}"] if index else head),
                *(f"--node-ip-address={host}", f"--num-cpus={cpus}", "--num-gpus=0"),
                "--object-store-memory=200000000",
                *(f"--{name}-port={19000 + 10 * index + place}" for place, name in enumerate(_AGENT_PORTS)),
                *(f"--min-worker-port={20000 + 1000 * index}", f"--max-worker-port={20999 + 1000 * index}"),
            ]
            log = Path(folder, f"node{index}.log")
            with log.open("w") as output:
                node = psutil.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | env | home | {"PYTHONUNBUFFERED": "1"},
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
            stop.callback(_kill_with_descendants, node)
            _wait_until_started(node, log, 19000 + 10 * index)
            nodes.append(node)
        yield RayCluster(env, nodes)


def _wait_until_started(node: psutil.Popen, log: Path, agent_port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while "Ray runtime started" not in log.read_text():
        if node.poll() is not None or time.monotonic() > deadline:
            crashes = [each.read_text()[:1000] for each in log.parent.glob("ray/session_latest/logs/*.err")]
            raise RuntimeError("\n".join(["A Ray node did not start:", log.read_text()[-3000:], *crashes]))
        _announce_agent_port(node, agent_port)
        time.sleep(0.1)


def _announce_agent_port(node: psutil.Popen, port: int) -> None:
    """Ray does not pass this one port on to its raylet, which waits for the agent to write it down."""
    with suppress(psutil.Error):
        for child in node.children():
            flags = dict(flag.split("=", 1) for flag in child.cmdline() if "=" in flag)
            if {"--node_id", "--session_dir"} <= flags.keys():
                file = Path(flags["--session_dir"], f"dashboard_agent_listen_port_{flags['--node_id']}")
                if not file.exists():
                    (draft := file.with_suffix(".draft")).write_text(str(port))
                    draft.replace(file)


def _is(process: psutil.Process, title: str) -> bool:
    try:
        return title in " ".join(process.cmdline())
    except psutil.Error:
        return False


def _kill_with_descendants(node: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in node, *node.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    node.wait()
