import pytest

from tailrace.ops.cpu import CpuDevice, instruction_sets
from tests.support.tensors import normal, stored  # noqa: F401


@pytest.fixture(params=instruction_sets())
def isa(request):
    return request.param


@pytest.fixture
def device(isa):
    return CpuDevice(3, isa)
