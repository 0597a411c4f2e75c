import tempfile

import pytest


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch, tmp_path):
    """Polls come quickly, and the command's logs and settings stay within the test."""
    monkeypatch.setattr("tailrace.bench.stress.run.POLL_SECONDS", 0.02)
    monkeypatch.setattr("tailrace.cli.stress.log_to_stderr", lambda _: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
