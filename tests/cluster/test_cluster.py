"""The test cluster itself: two nodes, and no way out."""

import subprocess
import sys

import psutil
import pytest

from benchmarks import namespace
from benchmarks.ray_cluster import HOSTS
from benchmarks.ray_cluster import ray_cluster as start_cluster


def test_no_cluster_starts_outside_the_namespace(monkeypatch):
    monkeypatch.setattr(namespace, "is_inside", lambda: False)
    monkeypatch.setattr("psutil.Popen", None)
    with pytest.raises(RuntimeError, match="only in the network namespace"), start_cluster():
        pass


@pytest.mark.slow
def test_two_nodes_on_loopback_alone(ray_cluster):
    assert [name for name, device in psutil.net_if_stats().items() if device.isup] == ["lo"]
    script = "import ray; ray.init(); print(*sorted(node['NodeManagerAddress'] for node in ray.nodes()))"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert tuple(output.split()) == HOSTS
