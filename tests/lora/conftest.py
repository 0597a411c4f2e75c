import pytest

from tests.support.adapters import write_adapter
from tests.support.toy import save_toy


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_toy(tmp_path_factory.mktemp("lora") / "toy")


@pytest.fixture(scope="session")
def adapters(base):
    """By name. They differ in rank and in their modules."""
    return {
        "a": write_adapter(base.parent / "a", base, seed=1),
        "b": write_adapter(base.parent / "b", base, seed=2, rank=19, targets=["k_proj", "up_proj"]),
        "c": write_adapter(base.parent / "c", base, seed=3, rank=1),
    }
