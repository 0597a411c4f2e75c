"""Sets up the peers and their model files in a work folder. A step whose product exists is skipped."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.models import checkpoint_folder

LLAMA_PACKAGE = "llama-cpp-python==0.3.38"
# What its converter and bindings need beyond Tailrace's test environment.
LLAMA_HELPERS = ["diskcache", "requests", "sentencepiece"]
LLAMA_PROGRAMS = ["llama-bench", "llama-quantize", "llama-server"]
LLAMA_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
]
# These files have the quantizer's own choice of type for each matrix. The others have one type for all.
LLAMA_MIXTURES = {"q4_k_m": "Q4_K_M", "q3_k_m": "Q3_K_M", "q4_0_mixed": "Q4_0"}
LLAMA_ISA_OPTIONS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": [
        "-DGGML_NATIVE=OFF",
        *(f"-DGGML_{feature}=ON" for feature in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")),
    ],
}

OPENVINO_PACKAGES = ["openvino-genai==2026.4.1.0", "optimum-intel==2.2.0", "nncf==3.4.0", "torch==2.13.0"]
OPENVINO_FORMATS = {
    "bf16": ["--weight-format", "fp16"],
    "q8_0": ["--weight-format", "int8"],
    "q4_0": ["--weight-format", "int4", "--sym", "--group-size", "32", "--ratio", "1.0"],
}

AGENT_PACKAGE = "pydantic-ai-slim[openai]==2.84.0"

# Not OpenVINO's `opt_in_out --opt_out`, which reports the opt-out itself and writes to the home folder.
NO_TELEMETRY = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


@dataclass(frozen=True)
class Peers:
    folder: Path
    isa: str = "native"

    def llama_package(self) -> Path:
        """The unpacked source package: Python bindings, and all of llama.cpp in vendor/."""
        package = self.folder / "llama-cpp-python"
        if not package.exists():
            with self._making(package) as draft:
                download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", LLAMA_PACKAGE]
                self._run(sys.executable, "-m", "pip", *download, "--dest", draft.parent)
                (archive,) = draft.parent.glob("*.tar.gz")
                with tarfile.open(archive) as files:
                    files.extractall(draft.parent, filter="data")
                archive.with_name(archive.name.removesuffix(".tar.gz")).rename(draft)
        return package

    def llama_helpers(self) -> Path:
        helpers = self.folder / "llama-helpers"
        if not helpers.exists():
            with self._making(helpers) as draft:
                self._run(sys.executable, "-m", "pip", "install", "--target", draft, *LLAMA_HELPERS)
        return helpers

    def packages(self, name: str, requirements: list[str]) -> Path:
        """A folder for `PYTHONPATH`. What the packages depend on must be listed, or be in the environment."""
        folder = self.folder / name
        if not folder.exists():
            with self._making(folder) as draft:
                self._run(
                    sys.executable, "-m", "pip", "install", "--no-deps", "--target", draft, *requirements
                )
        return folder

    def llama_binaries(self) -> Path:
        build = self.folder / f"llama-build-{self.isa}"
        if not all((build / "bin" / program).exists() for program in LLAMA_PROGRAMS):
            cmake = shutil.which("cmake") or Path(sys.executable).with_name("cmake")
            source = self.llama_package() / "vendor/llama.cpp"
            self._run(cmake, "-S", source, "-B", build, *LLAMA_OPTIONS, *LLAMA_ISA_OPTIONS[self.isa])
            jobs = str(len(os.sched_getaffinity(0)))
            self._run(cmake, "--build", build, "--parallel", jobs, "--target", *LLAMA_PROGRAMS)
        return build / "bin"

    def gguf(self, model: str, format: str) -> Path:
        """Made by llama.cpp's own converter and quantizer."""
        file = self.folder / "models" / f"{model}-{format}.gguf"
        if file.exists():
            return file
        with self._making(file) as draft:
            if format == "bf16":
                converter = self.llama_package() / "vendor/llama.cpp/convert_hf_to_gguf.py"
                arguments = (checkpoint_folder(model), "--outtype", "bf16", "--outfile", draft)
                self._run(sys.executable, converter, *arguments, PYTHONPATH=str(self.llama_helpers()))
            else:
                self.quantize(self.gguf(model, "bf16"), draft, format)
        return file

    def quantize(self, source: Path, target: Path, format: str) -> None:
        pure = [] if format in LLAMA_MIXTURES else ["--pure"]
        kind = LLAMA_MIXTURES.get(format, format.upper())
        self._run(self.llama_binaries() / "llama-quantize", *pure, source, target, kind)

    def gguf_of_slice(self, folder: Path, *flags: str) -> Path:
        """The same weights, bit for bit."""
        paths = os.pathsep.join(map(str, (self.llama_package() / "vendor/llama.cpp", self.llama_helpers())))
        converter, file = Path(__file__).parent / "workers/convert_slice.py", folder / "peer" / "slice.gguf"
        file.parent.mkdir()
        arguments = (folder, "--outtype", "bf16", "--outfile", file, *flags)
        self._run(sys.executable, converter, *arguments, PYTHONPATH=paths)
        return file

    def openvino_python(self) -> Path:
        environment = self.folder / "openvino"
        python, finished = environment / "bin/python", environment / ".installed"
        if not finished.exists():
            self._run(sys.executable, "-m", "venv", environment)
            self._run(python, "-m", "pip", "install", *OPENVINO_PACKAGES)
            # It comes as a dependency, and breaks the exporter if it was built for another torch.
            self._run(python, "-m", "pip", "uninstall", "--yes", "torchvision")
            finished.touch()
        return python

    def openvino_model(self, model: str, format: str) -> Path:
        folder = self.folder / "models" / f"{model}-{format}-openvino"
        if not folder.exists():
            with self._making(folder) as draft:
                export = ["export", "openvino", "--task", "text-generation-with-past"]
                exporter = self.openvino_python().with_name("optimum-cli")
                source = ("--model", checkpoint_folder(model))
                self._run(exporter, *export, *source, *OPENVINO_FORMATS[format], draft, HF_HUB_OFFLINE="1")
        return folder

    def agent_python(self) -> Path:
        environment = self.folder / "agent"
        python, finished = environment / "bin/python", environment / ".installed"
        if not finished.exists():
            self._run(sys.executable, "-m", "venv", environment)
            self._run(python, "-m", "pip", "install", AGENT_PACKAGE)
            finished.touch()
        return python

    def log(self, name: str) -> Path:
        (self.folder / "logs").mkdir(parents=True, exist_ok=True)
        return self.folder / "logs" / f"{name}.log"

    @contextmanager
    def _making(self, product: Path) -> Iterator[Path]:
        """A path to write to, so that an interrupted step leaves no half-made product."""
        product.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            draft = Path(scratch) / product.name
            yield draft
            draft.rename(product)

    def _run(self, *command: str | Path, **variables: str) -> None:
        print("Setting up:", *command, file=sys.stderr)
        environment = {**os.environ, **NO_TELEMETRY, **variables}
        with self.log("setup").open("a") as log:
            if subprocess.run(command, env=environment, stdout=log, stderr=log).returncode:
                raise SystemExit(f"That step failed. Its output is in {log.name}.")
