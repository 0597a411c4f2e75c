import numpy as np
import pytest

from tests.cuda import interpreter
from tests.cuda.harness import DTYPES
from tests.support.tensors import normal, stored  # noqa: F401

interpreter.install()


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _let_infinities_be():
    """The interpreter computes masked lanes in numpy, which would warn of them."""
    with np.errstate(all="ignore"):
        yield
