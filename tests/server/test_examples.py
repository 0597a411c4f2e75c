import os
import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT

EXPECTED = {
    "offline.py": r"Paris(.|\n)*Salty: (Yes|No)\n",
    "structured_output.py": r"Country\(capital=.*Paris",
    "tool_call.py": r'Call: weather \{"city": ?"(Oslo|Cairo)"\}\n\S',
    "anthropic_stream.py": r"\n[1-9]\d* tokens\n",
}


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_each_example_runs(smol_server, name):
    argument = smol_server.model if name == "offline.py" else f"http://127.0.0.1:{smol_server.port}"
    command = [sys.executable, ROOT / "examples" / name, argument]
    result = subprocess.run(
        command, env=os.environ | {"no_proxy": "127.0.0.1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.search(EXPECTED[name], result.stdout), result.stdout
