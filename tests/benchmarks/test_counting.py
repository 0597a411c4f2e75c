"""How tokens, limits and divergences are counted."""

import math
import struct

import numpy as np
import pytest

from benchmarks.accuracy import kl_divergences
from benchmarks.limits import Limits, limit_tokens_per_second
from benchmarks.models import Shape, gguf_weight_bytes
from benchmarks.workers.protocol import Timing
from benchmarks.workloads import CELLS, rotations

SMOL_360M = Shape(960, 2560, 32, 15, 5, 49152)


@pytest.mark.parametrize(
    ("cell", "timing", "rate"),
    [
        ("prefill", Timing(2, 1, 2, 1), 256),
        ("decode", Timing(1, 1, 3, 65), 32),
        ("long", Timing(100, 1, 104, 65), 16),
        ("long", Timing(100, 5, 104, 65), 15),
        ("batch", Timing(5, 16, 8, 1024), 128),
    ],
)
def test_each_cell_counts_its_own_span(cell, timing, rate):
    assert CELLS[cell].tokens_per_second(timing) == rate


def test_every_engine_takes_a_turn_at_going_first():
    assert ["".join(order) for order in rotations("abc", 4)] == ["abc", "bca", "cab", "abc"]


@pytest.mark.parametrize("kv_value_bytes", [1, 2])
def test_the_decode_limit_counts_kv_bytes(kv_value_bytes):
    sizes = {"weight_bytes": 200e6, "quantized": True, "kv_value_bytes": kv_value_bytes}
    limit = limit_tokens_per_second(Limits(2e10, math.inf, math.inf), SMOL_360M, CELLS["long"], **sizes)
    assert limit == pytest.approx(2e10 / (200e6 + (4096 + 32.5) * 32 * 640 * kv_value_bytes))


def test_the_prefill_limit_follows_the_arithmetic_of_the_format():
    def limit(quantized):
        sizes = {"weight_bytes": 0, "quantized": quantized, "kv_value_bytes": 2}
        return limit_tokens_per_second(Limits(math.inf, 1e11, 2e11), SMOL_360M, CELLS["prefill"], **sizes)

    matmul_ops, attention_ops = 2 * 31 * 9_830_400, 31 * 4 * 960 * 256
    assert limit(False) == pytest.approx(1e11 / (matmul_ops + attention_ops), rel=0.01)
    assert limit(True) == pytest.approx(1e11 / (matmul_ops / 2 + attention_ops), rel=0.01)


def test_kl_is_from_the_reference_and_ignores_offsets():
    reference, other = np.log(np.tile([0.5, 0.5], (70, 1))), np.log(np.tile([0.9, 0.1], (70, 1))) + 1000
    assert kl_divergences(reference, other) == pytest.approx([0.5 * math.log(0.25 / 0.09)] * 70)


def test_gguf_metadata_is_not_counted_as_weights(tmp_path):
    def text(value):
        return struct.pack("<Q", len(value)) + value

    count = text(b"count") + struct.pack("<II", 4, 7)
    tokens = text(b"tokens") + struct.pack("<IIQ", 9, 8, 2) + text(b"a") + text(b"bc")
    (path := tmp_path / "model.gguf").write_bytes(
        b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + count + tokens + bytes(99)
    )
    assert gguf_weight_bytes(path) == 99
