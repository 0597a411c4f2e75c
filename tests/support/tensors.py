"""Fixtures for kernel tests."""

import itertools

import numpy as np
import pytest
import torch

from tailrace.checkpoint import TensorRef


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape, np.float32)


@pytest.fixture
def stored(tmp_path):
    """Writes values to a file in a dtype, at an odd offset."""
    names = itertools.count()

    def store(values, dtype="float32"):
        data = torch.from_numpy(values).to(getattr(torch, dtype)).view(torch.uint8).numpy().tobytes()
        path = tmp_path / str(next(names))
        path.write_bytes(b"pad" + data)
        return TensorRef(path.name, path, 3, len(data), dtype, values.shape)

    return store
