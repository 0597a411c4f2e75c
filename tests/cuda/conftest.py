import numpy as np
import pytest

from tailrace.ops.cuda.device import InterpretedDevice
from tests.cuda import interpreter
from tests.cuda.harness import DTYPES
from tests.support.tensors import normal, stored  # noqa: F401

interpreter.install()


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _leave_the_self_test_to_its_own_tests(request, monkeypatch):
    """Interpreted, it would add seconds to every load. On a GPU it runs in every test."""
    if request.path.name != "test_self_test.py":
        monkeypatch.setattr(InterpretedDevice, "self_test_rows", 0)


@pytest.fixture(autouse=True)
def _let_infinities_be():
    """The interpreter computes masked lanes in numpy, which would warn of them."""
    with np.errstate(all="ignore"):
        yield
