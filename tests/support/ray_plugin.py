"""The `ray_cluster` fixture, and the network namespace that its tests run in.

pytest runs those tests last, in a second pytest inside the namespace, and shows their reports as its own.
"""

import json
import os
import subprocess
import sys

import pytest

from benchmarks import namespace
from tests.support.models import smol_folder

_REPORTS = "TAILRACE_TEST_REPORTS_FD"


@pytest.fixture(scope="session")
def ray_cluster():
    """Two nodes with two CPUs each. The test's subprocesses find it by RAY_ADDRESS."""
    from benchmarks.ray_cluster import ray_cluster

    with ray_cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.env.items():
            patch.setenv(name, value)
        yield cluster


def pytest_configure(config):
    if descriptor := os.environ.pop(_REPORTS, None):
        config.pluginmanager.register(_ReportSender(config, int(descriptor)))


def pytest_itemcollected(item):
    if "ray_cluster" in getattr(item, "fixturenames", ()):
        item.add_marker("ray")


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    on_ray = [item for item in session.items if item.get_closest_marker("ray")]
    is_worker = hasattr(session.config, "workerinput")  # Of pytest-xdist: the fixture then refuses to start.
    if not on_ray or namespace.is_inside() or is_worker or session.config.option.collectonly:
        return (yield)
    session.items = [item for item in session.items if item not in on_ray]
    result = yield
    _run_in_namespace(session, on_ray)
    return result


def _run_in_namespace(session, items):
    smol_folder()  # Nothing can be downloaded in there.
    config = session.config
    command = [sys.executable, "-m", "pytest", "-m", "", "-p", "no:cacheprovider", "--no-header"]
    command += [f"--maxfail={config.option.maxfail or 0}", *(item.nodeid for item in items)]
    reading, writing = os.pipe()
    finished = 0
    with (
        subprocess.Popen(
            namespace.isolated(command),
            cwd=config.rootpath,
            env=os.environ | {_REPORTS: str(writing)},
            pass_fds=[writing],
            stdout=subprocess.DEVNULL,
        ) as inner,
        open(reading) as reports,
    ):
        os.close(writing)
        for line in reports:
            report = config.hook.pytest_report_from_serializable(config=config, data=json.loads(line))
            report.location = tuple(report.location)
            if report.when == "setup":
                config.hook.pytest_runtest_logstart(nodeid=report.nodeid, location=report.location)
            config.hook.pytest_runtest_logreport(report=report)
            if report.when == "teardown":
                config.hook.pytest_runtest_logfinish(nodeid=report.nodeid, location=report.location)
                finished += 1
    if finished != len(items) or (inner.returncode and not session.testsfailed):
        raise session.Failed(
            f"{finished} of {len(items)} Ray tests ran, and their pytest exited with {inner.returncode}"
        )


class _ReportSender:
    def __init__(self, config, descriptor):
        self._config = config
        self._pipe = open(descriptor, "w")  # noqa: SIM115

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        print(json.dumps(data), file=self._pipe, flush=True)
