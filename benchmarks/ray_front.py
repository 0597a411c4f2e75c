"""Starts and stops `tailrace replicas` on the cluster of `ray_cluster`."""

import json
import sys
import time
from pathlib import Path
from typing import Self

from benchmarks.ray_cluster import RayCluster
from benchmarks.servers import START_SECONDS, Server


class RayFront(Server):
    def __init__(
        self,
        cluster: RayCluster,
        model: Path,
        replicas: int,
        flags: list[str],
        log: Path,
        core: int | None = None,
    ) -> None:
        self._replicas = replicas
        joining = ["env", *(f"{name}={value}" for name, value in cluster.env.items())]
        command = [sys.executable, "-m", "tailrace", "replicas", str(model), f"--num_replicas={replicas}"]
        super().__init__([*joining, *pinned(core), *command, "--shutdown_grace=0", *flags], log)

    def __enter__(self) -> Self:
        """Returns once every replica can answer."""
        try:
            while json.loads(self.get("/health") or "{}").get("replicas") != self._replicas:
                if self.process.poll() is not None or time.perf_counter() > self.started + START_SECONDS:
                    raise SystemExit(f"The replicas did not start:\n{self._log.read_text()[-2000:]}")
                time.sleep(0.5)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()  # Not killed, so that it removes its replicas.
        self.process.wait()

    def get(self, route: str) -> str | None:
        try:
            return super().get(route)
        except TimeoutError:  # The port is bound before Ray is joined.
            return None


def pinned(core: int | None) -> list[str]:
    return [] if core is None else ["taskset", "--cpu-list", str(core)]
