import warnings

import pytest

from tailrace.text import Tokenizer
from tests.support.agent_server import start
from tests.support.models import SMOL
from tests.support.puppet import Strings
from tests.support.server import Server, save_talking_toy


@pytest.fixture(scope="session")
def smol_server(smol):
    with Server(SMOL) as server:
        yield server


@pytest.fixture(scope="session")
def talking_toy(tmp_path_factory):
    return save_talking_toy(tmp_path_factory.mktemp("talking-toy"))


@pytest.fixture(scope="session")
def toy_server(talking_toy, tmp_path_factory):
    with Server(talking_toy, strings=Strings(tmp_path_factory.mktemp("strings"))) as server:
        yield server


@pytest.fixture(scope="session")
def agent_server(talking_toy, tmp_path_factory):
    with start(talking_toy, Strings(tmp_path_factory.mktemp("strings"))) as server:
        yield server


@pytest.fixture(scope="session")
def smol_tokenizer(smol):
    return Tokenizer.load(smol)


@pytest.fixture
def strings(tmp_path):
    return Strings(tmp_path / "strings")


@pytest.fixture(autouse=True)
def _allow_the_clients_deprecated_completions_call():
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)
