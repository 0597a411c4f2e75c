import pytest

from tests.smg.clients import KV_EVENTS, stub_of
from tests.support.models import SMOL
from tests.support.puppet import Strings
from tests.support.server import Server


@pytest.fixture(scope="session")
def worker(smol, tmp_path_factory):
    strings = Strings(tmp_path_factory.mktemp("strings"))
    with Server(SMOL, "--grpc_port", 0, KV_EVENTS, strings=strings) as server:
        yield server


@pytest.fixture(scope="session")
def stub(worker):
    return stub_of(worker)
