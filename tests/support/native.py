"""A fixture for the tests of native targets. Importing it into a test file or a conftest.py turns it on."""

import pytest

from tailrace import LLM


@pytest.fixture(scope="module", autouse=True)
def require_native_targets():
    """Otherwise a broken target would fall back to autodeploy, which agrees with transformers too.

    A test that names a `backend` or a `modeling_v2` gets what it names.
    """
    start = LLM.__init__

    def start_natively(self, *arguments, **options):
        default = {} if "backend" in options else {"modeling_v2": "require"}
        start(self, *arguments, **default | options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LLM, "__init__", start_natively)
        yield
