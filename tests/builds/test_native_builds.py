"""The C++ code under sanitizers and Clang, and the x86 and Arm kernels on processors that lack them."""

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
    choice = f"-DTAILRACE_KERNEL_SETS={'|'.join(sets)}", "-DTAILRACE_EMULATE=ON"
    run("cmake", "-S", ROOT, "-B", folder, *choice, *settings)
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count()))


@pytest.mark.parametrize(
    ("sanitizers", "sets"),
    [
        # The sets that are left out differ from these in their products, and index memory alike.
        ("address,undefined", ["avx512_vnni", "avx2", "portable"] if IS_X86 else ["portable"]),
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
    sets = [*sets, *["avx512_zen", "amx"] * ("avx512_vnni" in sets)]
    assert sorted(output.splitlines()) == sorted(f"{name}: done" for name in sets)


@pytest.mark.skipif(not IS_X86, reason="These are the x86 sets")
@pytest.mark.parametrize(
    "flags",
    [
        "-DTAILRACE_SIMD_AVX2",
        "-march=cascadelake -DTAILRACE_SIMD_AVX512 -DTAILRACE_SIMD_VNNI "
        "-DTAILRACE_ALSO_avx512_zen -DTAILRACE_ALSO_amx",
    ],
    ids=["avx2", "avx512"],
)
def test_clang_accepts_the_kernels(flags):
    """GCC is more lenient with C++20 than Clang 14, the oldest that is supported."""
    common = ["-std=c++20", "-fsyntax-only", "-Wall", "-Werror", "-march=haswell", "-DTAILRACE_ISA=checked"]
    assert not run("clang++", *common, *flags.split(), "-Icsrc", "csrc/kernels/kernels.cpp", cwd=ROOT)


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
    sets = ["i8mm", "neon", "portable"]
    assert run("qemu-aarch64", "-cpu", "max", tests).splitlines() == [f"{name}: done" for name in sets]
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", tests, "--list").split() == sets[1:]
    assert run("qemu-aarch64", "-cpu", "cortex-a53", tests, "--list").split() == sets[2:]


@pytest.mark.skipif(not IS_X86, reason="AVX-512 is emulated with AVX2")
def test_numerical_suites_on_the_sets_that_this_processor_lacks(tmp_path):
    nanobind = run(sys.executable, "-m", "nanobind", "--cmake_dir").strip()
    lacking = {"avx_vnni", "avx512", "avx512_vnni", "avx512_zen", "amx"} - set(instruction_sets())
    sets = ["avx512_vnni", "portable", *sorted(lacking)]
    build(tmp_path / "build", sets, f"-Dnanobind_DIR={nanobind}", f"-DPython_EXECUTABLE={sys.executable}")
    package = shutil.copytree(
        ROOT / "src/tailrace", tmp_path / "tailrace", ignore=shutil.ignore_patterns("*.so")
    )
    shutil.copy(next((tmp_path / "build").glob("_native*.so")), package / "ops/cpu")

    # Without `site`, so that the installed package cannot come first.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    # Emulation is slow, so only amx runs whole models. It shares all but its matmuls with the two VNNI sets.
    matmuls = "test_quantized.py or test_int16.py"
    chosen = " or ".join(["amx", *(f"({name} and ({matmuls}))" for name in lacking)])
    suites = ["tests/ops", "tests/models/test_parity.py", "tests/engine/test_same_answer.py"]
    output = run(sys.executable, "-S", "-m", "pytest", "-v", "-k", chosen, *suites, cwd=ROOT, env=environment)
    assert "test_family[llama-amx] PASSED" in output
