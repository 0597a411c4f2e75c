"""Runs a command where nothing but loopback can be reached.

Ray calls addresses outside the machine even with its usage reports off, so it only ever runs in here.
"""

import os
import subprocess
import sys
from pathlib import Path

_MARK = "TAILRACE_IN_NAMESPACE"


def is_inside() -> bool:
    return os.environ.get(_MARK) == "1"


def require_no_route() -> None:
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    devices = {route.split()[0] for route in routes}
    if (ipv6 := Path("/proc/net/ipv6_route")).exists():
        devices |= {route.split()[-1] for route in ipv6.read_text().splitlines()}
    if not is_inside() or devices - {"lo"}:
        raise RuntimeError("Ray may start only in the network namespace that benchmarks.namespace makes.")


def isolated(command: list[str]) -> list[str]:
    """It gets process ids of its own too, so all that it starts dies with it, or with the caller.

    Models must be in the hub's cache already.
    """
    proxies = [name for name in os.environ if name.lower().endswith("_proxy")]
    return [
        *("env", *(f"--unset={name}" for name in proxies), f"{_MARK}=1", "HF_HUB_OFFLINE=1"),
        *("unshare", *([] if os.geteuid() == 0 else ["--map-root-user"])),
        *("setpriv", "--pdeathsig=KILL"),
        *("unshare", "--net", "--pid", "--mount-proc", "--kill-child"),
        # The shell stays as process 1, to reap orphans.
        *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit $?', "sh", *command),
    ]


def move_inside() -> None:
    """From outside, runs this program again in a namespace, and exits with its status."""
    if not is_inside():
        sys.exit(subprocess.call(isolated([sys.executable, *sys.orig_argv[1:]])))


if __name__ == "__main__":
    sys.exit(subprocess.call(isolated(sys.argv[1:])))
