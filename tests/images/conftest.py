from functools import cache

import pytest

from tests.images.clients import NAME
from tests.images.host import ImageHost
from tests.images.toys import save_toy
from tests.images.truth import Truth
from tests.support.server import Server


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The folder of a family's toy."""
    return cache(lambda family: save_toy(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def truth_of():
    return cache(Truth)


@pytest.fixture(scope="session")
def hosts():
    """One that the server may fetch from, and one that it may not."""
    with ImageHost() as listed, ImageHost() as unlisted:
        yield listed, unlisted


@pytest.fixture(scope="session")
def server(toy, hosts):
    flags = "--dtype", "float32", "--grpc_port", 0, "--allowed_image_hosts", hosts[0].address
    with Server(toy("llava"), *flags, "--served_model_name", NAME) as server:
        yield server


@pytest.fixture(scope="session")
def llava(toy, truth_of):
    return truth_of(toy("llava"))
