import pytest

from tests.kserve.clients import TOY, grpc_client, http_client, plain_stub
from tests.support.models import SMOL
from tests.support.puppet import Strings
from tests.support.server import Server, save_talking_toy


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return save_talking_toy(tmp_path_factory.mktemp("kserve-toy"))


@pytest.fixture(scope="session")
def server(toy, tmp_path_factory):
    """A puppet toy, and echo."""
    flags = "--served_model_name", TOY, "--grpc_port", 0, "--echo_model"
    with Server(toy, *flags, strings=Strings(tmp_path_factory.mktemp("strings"))) as server:
        server.wait_for_log(f"Serving {TOY} ")  # Echo is ready first.
        yield server


@pytest.fixture(scope="session")
def smol_server(smol):
    with Server(SMOL, "--grpc_port", 0) as server:
        yield server


@pytest.fixture(params=[grpc_client, http_client])
def connect(request):
    return request.param


@pytest.fixture
def client(server, connect):
    with connect(server) as client:
        yield client


@pytest.fixture
def stub(server):
    with plain_stub(server) as stub:
        yield stub
