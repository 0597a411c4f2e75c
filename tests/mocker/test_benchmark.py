import os
import re
import subprocess
import sys

import pytest

from benchmarks.dialects import DIALECTS
from tests.support.server import ROOT


def test_a_lost_token_fails_the_run():
    class Client:
        def messages(self):
            yield [(0.0, b'{"choices": [{"text": " one two"}]}')]

    assert list(DIALECTS["completions"].arrivals(Client(), 2)) == [[(0.0, 2)]]
    with pytest.raises(SystemExit, match="2 of 3 tokens"):
        list(DIALECTS["completions"].arrivals(Client(), 3))


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="The client needs a core of its own.")
def test_every_protocol_gets_its_rows():
    sizes = ["--streams=4", "--tokens=20", "--requests=2", "--step_ms=0"]
    command = [sys.executable, "-m", "benchmarks.protocols", *sizes]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r"^\| (\w+) \| -?\d", result.stdout, re.MULTILINE) == [*DIALECTS] * 2, result.stderr
