import os

import pytest
from hypothesis import settings

from tests.support.models import smol_folder

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# `make gpu-check` runs tests/cuda on the card. Otherwise no test may wander onto one.
if os.environ.get("TAILRACE_TEST_GPU") != "1":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

settings.register_profile("tailrace", derandomize=True, deadline=None, database=None)
settings.load_profile("tailrace")


@pytest.fixture(scope="session")
def smol():
    """The folder of SmolLM2-135M-Instruct."""
    return smol_folder()
