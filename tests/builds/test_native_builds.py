"""The C++ code under sanitizers, and the AVX-512 and NEON kernels on processors that lack them."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tailrace.ops.cpu import instruction_sets

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
IS_X86 = platform.machine() == "x86_64"


def run(*command, **options):
    options.setdefault("env", os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"})
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


def build(folder, sets, *settings):
    choice = f"-DTAILRACE_KERNEL_SETS={'|'.join(sets)}", "-DTAILRACE_EMULATE_AVX512=ON"
    run("cmake", "-S", ROOT, "-B", folder, *choice, *settings)
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count()))


@pytest.mark.parametrize(
    ("sanitizers", "sets"),
    [
        # One for each vector width: the AVX-512 sets differ in their products, and index memory alike.
        ("address,undefined", ["avx512_bf16", "avx2", "portable"] if IS_X86 else ["portable"]),
        # Threads share work alike in every set.
        ("thread", ["avx2" if IS_X86 else "portable"]),
    ],
    ids=["memory", "threads"],
)
def test_kernels_under_sanitizers(tmp_path, sanitizers, sets):
    flags = f"-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize={sanitizers} -fno-sanitize-recover=all"
    settings = flags, "-DCMAKE_BUILD_TYPE=None", "-DTAILRACE_PYTHON=OFF", "-DTAILRACE_TESTS=ON"
    build(tmp_path, sets, *settings)
    # Older sanitizers cannot live with the address randomization of newer kernels.
    output = run("setarch", "--addr-no-randomize", tmp_path / "kernel_tests")
    assert sorted(output.splitlines()) == sorted(f"{name}: done" for name in sets)


def test_neon_kernels_under_qemu(tmp_path):
    target = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ]
    build(
        tmp_path,
        ["neon", "portable"],
        *target,
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DTAILRACE_PYTHON=OFF",
        "-DTAILRACE_TESTS=ON",
    )
    tests = tmp_path / "kernel_tests"
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", tests).split() == ["neon:", "done", "portable:", "done"]
    # This one has no dot product.
    assert run("qemu-aarch64", "-cpu", "cortex-a53", tests).split() == ["portable:", "done"]


@pytest.mark.skipif(not IS_X86, reason="AVX-512 is emulated with AVX2")
def test_numerical_suites_on_emulated_avx512(tmp_path):
    nanobind = run(sys.executable, "-m", "nanobind", "--cmake_dir").strip()
    # avx512_vnni has the float kernels of avx512 and the integer kernels of avx512_bf16.
    sets = ["avx512_bf16", "portable", *{"avx512"} - set(instruction_sets())]
    build(tmp_path / "build", sets, f"-Dnanobind_DIR={nanobind}", f"-DPython_EXECUTABLE={sys.executable}")
    package = shutil.copytree(
        ROOT / "src/tailrace", tmp_path / "tailrace", ignore=shutil.ignore_patterns("*.so")
    )
    shutil.copy(next((tmp_path / "build").glob("_native*.so")), package / "ops/cpu")

    # Without `site`, so that the installed package cannot come first.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    suites = ["tests/ops", "tests/models/test_parity.py", "tests/engine/test_same_answer.py"]
    # Emulation is slow. The ops' own tests compare bits in every set, so whole engines run on one.
    chosen = "avx512_bf16 or (avx512 and not test_same_answer.py)"
    output = run(sys.executable, "-S", "-m", "pytest", "-v", "-k", chosen, *suites, cwd=ROOT, env=environment)
    assert "test_family[llama-avx512_bf16] PASSED" in output
