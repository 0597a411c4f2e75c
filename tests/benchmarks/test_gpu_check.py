"""`make gpu-check` at toy size. Its parity part is tests/cuda."""

import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("part", "rows"), [("dense", 7 + 2 * 5), ("families", 9), ("baseline", 4), ("host", 2), ("nccl", 3)]
)
def test_each_part_prints_its_rows(part, rows):
    command = ["make", "gpu-check", f"PART={part}", f"GPU_PYTHON={sys.executable}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(re.findall(r"^\|[^|]*\| [\d,.]+(?: \||×)", result.stdout, re.MULTILINE)) == rows, result.stdout


def test_the_front_end_benchmark_runs_both_ways():
    command = [sys.executable, "-m", "benchmarks.front_end", "--streams=2", "--step_ms=1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.count("idle,") == 2, result.stderr[-3000:]
