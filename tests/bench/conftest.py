import json
import logging
from typing import NamedTuple

import pytest

from tailrace.backends.interface import Limits
from tailrace.cli import main
from tests.bench.mock_server import MockServer
from tests.support.server import save_talking_toy


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    """Runs `tailrace bench` in this process and in `tmp_path`, on a machine of scripted limits."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.delenv("TAILRACE_BENCH_API_KEY", raising=False)
    for module in "profile", "targets.engine":
        monkeypatch.setattr(f"tailrace.bench.{module}.measure_limits", lambda *_: Limits(1e12, 2e12, 4e12))
    monkeypatch.setattr(logging, "basicConfig", lambda **settings: None)
    level = logging.getLogger("tailrace").level

    def bench(words, *more):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["bench", *words.split(), *map(str, more)])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    yield bench
    logging.getLogger("tailrace").setLevel(level)


@pytest.fixture
def dataset(tmp_path):
    """Writes rows to d.jsonl."""
    return lambda rows: (tmp_path / "d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def saved(tmp_path):
    return lambda name: json.loads((tmp_path / name).read_text())


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return save_talking_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def mock():
    with MockServer() as server:
        yield server
