"""Checks the CUDA path on this machine's GPU. Without one, all of it runs interpreted, at toy size."""

import argparse
import os
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PARTS = ("parity", "dense", "families", "baseline", "host", "nccl")
NEEDED = (
    "torch",
    "triton",
    "transformers",
    "pytest",
    "hypothesis",
    "gguf",
    "msgspec",
    "jinja2",
    "tokenizers",
)
AUTODEPLOY_TESTS = "tests/cuda/test_autodeploy.py"


def why_no_autodeploy() -> str | None:
    found = version("transformers")
    if tuple(map(int, found.split(".")[:2])) < (5, 27):
        return f"it needs transformers 5.27, and this is {found}"
    try:
        import_module("tailrace.ops.cpu")
    except ImportError:
        return "its self-check needs the C++ kernels, which are not built"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, help="by default, all of them in this order")
    part = parser.parse_args().part
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        raise SystemExit(f"{sys.executable} lacks some packages: pip install {' '.join(missing)}")
    if part is None:
        # A process for each, so that none inherits another's memory on the GPU.
        for each in PARTS:
            if status := subprocess.call([sys.executable, "-u", "-m", __package__, each]):
                raise SystemExit(status)
        return

    import torch

    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    if torch.cuda.is_available():
        os.environ["TAILRACE_TEST_GPU"] = "1"
        print(f"## {part}: {torch.cuda.get_device_name()}, torch {torch.__version__}")
    else:
        os.environ["TRITON_INTERPRET"] = "1"
        print(f"## {part}: no GPU. Kernels are interpreted at toy size, and their speeds mean nothing.")
    if part == "parity":
        if reason := why_no_autodeploy():
            print(f"The autodeploy backend is not checked: {reason}.")
        # Most of the time goes to compiling, which workers share out.
        workers = ["-n", str(min(8, len(os.sched_getaffinity(0))))] if find_spec("xdist") else []
        command = [
            sys.executable,
            "-u",
            "-m",
            "pytest",
            "-v",
            "--tb=short",
            "--no-header",
            *workers,
            # Tests that are slow only in the interpreter run too. Compiling for other GPUs does not.
            *("-m", "", "--ignore", "tests/cuda/test_compile.py"),
            *(["--ignore", AUTODEPLOY_TESTS] if reason else []),
            "tests/cuda",
        ]
        raise SystemExit(subprocess.call(command, cwd=REPOSITORY))
    import_module(f"{__package__}.{part}").main()


if __name__ == "__main__":
    main()
