"""Gates, residual streams and the less usual norms and rotations."""

import numpy as np
import pytest

from tailrace.ops import Batch
from tailrace.ops.cpu import EagerOps
from tailrace.ops.reference import ReferenceOps

POSITIONS = np.arange(40, 47, dtype=np.int32)
BATCH = Batch(POSITIONS, POSITIONS, POSITIONS, None, None)
CASES = {
    "concatenate": lambda ops, n: ops.concatenate(n(7, 3), n(7, 50)),
    "sigmoid": lambda ops, n: ops.gated(n(7, 37), n(7, 37) * 40),
    "silu": lambda ops, n: ops.gated(n(7, 37), n(7, 37) * 3, True),
    "mix": lambda ops, n: ops.mix_streams(n(7, 57), n(7, 57), 3),
    "spread": lambda ops, n: ops.spread(n(7, 19), n(7, 3)),
    "spread onto": lambda ops, n: ops.spread(n(7, 19), n(7, 3), 2, n(7, 57)),
    "agreement": lambda ops, n: ops.agreement(
        n(7, 57), n(7, 57) * np.float32([[1, 0, 1e-9]]).repeat(19, 1), 3
    ),
    "norm of each stream": lambda ops, n: ops.rms_norm(n(7, 57), n(57), 0.1, 19),
    "overlay": lambda ops, n: ops.overlay(n(7, 9), n(7, 9), np.float32(n(7, 1) > 0)),
    "given": lambda ops, n: ops.given(5),
    "shifted angles": lambda ops, n: ops.rotary_angles(
        n(5), 1.5, np.round(n(7, 3) * 9), np.float32([0, 1, 2, 0, 2])
    ),
    "rope at the end": lambda ops, n: ops.rope(n(7, 60), n(7, 12), 20, 8),
    "rope in pairs": lambda ops, n: ops.rope(n(7, 60), n(7, 12), 20, 3, True),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(device, name):
    def run(ops):
        random = np.random.default_rng(0)
        return CASES[name](ops, lambda *shape: random.standard_normal(shape, np.float32))

    np.testing.assert_allclose(
        run(EagerOps(device, BATCH)), run(ReferenceOps(BATCH, None)), atol=1e-6, rtol=1e-5
    )
