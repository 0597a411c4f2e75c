import pytest

from tailrace import LLM
from tailrace.service import loading
from tests.support.puppet import Strings
from tests.support.server import save_talking_toy


@pytest.fixture(scope="session")
def toy_folder(tmp_path_factory):
    return save_talking_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def strings(tmp_path_factory):
    """Every LLM made while this fixture lives is a puppet."""
    strings = Strings(tmp_path_factory.mktemp("strings"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "load_backend", strings.load_backend)
        yield strings


@pytest.fixture(scope="module")
def llm(toy_folder, strings):
    with LLM(toy_folder, max_batch_size=4, max_queue_size=4) as llm:
        yield llm
