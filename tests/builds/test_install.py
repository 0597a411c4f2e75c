"""Installs as users do, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, tailrace
with tailrace.LLM(sys.argv[1]) as llm:
    print(llm.chat([{"role": "user", "content": "What is the capital of France?"}]).outputs[0].text)
"""


def run(*command, cwd):
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_base_install_is_small_and_answers(tmp_path, smol, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)  # by way of the sdist
        requirement = next(tmp_path.glob("*.whl"))
    else:
        requirement = f"git+{ROOT.as_uri()}"
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "--no-compile",
        requirement,
        cwd=tmp_path,
    )

    (packages,) = venv.glob("lib/*/site-packages")
    size = sum(path.stat().st_size for path in packages.rglob("*") if path.is_file())
    print(f"{size / 1e6:.0f} MB")
    assert size <= 200e6
    assert not {"torch", "transformers"} & {path.name for path in packages.iterdir()}
    assert (packages / "tailrace/protocols/kserve/kserve.binpb").is_file()
    assert "Paris" in run(venv / "bin/python", "-c", SCRIPT, smol, cwd=tmp_path)
    assert "--served_model_name" in run(venv / "bin/tailrace", "serve", "--help", cwd=tmp_path)

    # The client brings an older protobuf, and pip does not ask what was there before.
    pip = sys.executable, "-m", "pip", "--python", venv / "bin/python"
    run(*pip, "install", "--no-compile", "tritonclient[grpc]", cwd=tmp_path)
    run(venv / "bin/python", "-c", "import tritonclient.grpc, tailrace.server.grpc_listener", cwd=tmp_path)


@pytest.mark.parametrize("target", ["serve", "test"])
def test_make_says_when_the_compiler_is_missing(tmp_path, target):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("MAKE", "MFLAGS"))}
    command = ["make", target, "CXX=no-such-compiler", f"VENV={tmp_path / 'venv'}"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert result.returncode != 0
    assert "needs a C++20 compiler" in result.stderr
    assert not (tmp_path / "venv").exists()
