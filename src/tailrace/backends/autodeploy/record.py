"""Remembers a self-check that has passed, in the user's cache folder. Losing it costs only the check."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

from tailrace.backends.autodeploy.deployment import Deployment
from tailrace.backends.autodeploy.kernels import AttentionSpec
from tailrace.backends.autodeploy.stepper import ResumeMode
from tailrace.backends.autodeploy.weights import Use
from tailrace.checkpoint import Checkpoint

MOST_RECORDS = 256
_SETTINGS_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")


class Findings(NamedTuple):
    """All that a load learns from the self-check."""

    deployment: Deployment
    vocab_size: int
    uses: dict[str, Use]


def files_of(checkpoint: Checkpoint, with_code: bool) -> list[object]:
    """The state of every file that may decide the result. Take it before any of them is read."""
    folders = [checkpoint.fetch_for_transformers(with_code)]
    folders += [checkpoint.adapter.source.folder] if checkpoint.adapter else []
    settings = (path for folder in folders for path in folder.iterdir() if path.suffix in _SETTINGS_SUFFIXES)
    code = (path for path in Path(__file__).parents[2].rglob("*") if path.suffix in (".py", ".so"))
    return [_state_of(path) for path in (*checkpoint.weight_files(), *sorted(settings), *sorted(code))]


def _state_of(path: Path) -> object:
    """Every write moves the change time, and unlike the modification time no program can set it back."""
    try:
        status = path.stat()
    except OSError:
        return path.name
    return path.name, os.path.realpath(path), status.st_ino, status.st_size, status.st_ctime_ns


def _packages() -> list[str]:
    """Every installed one, with its version: a model's code takes other paths if it finds optional ones."""
    return sorted(path.name for folder in sys.path if folder for path in Path(folder).glob("*.*-info"))


class Record:
    def __init__(self, files: list[object], module: object, settings: Iterable[object]) -> None:
        """`settings` are the options and the hardware that decide the result."""
        # A package that is installed for editing changes without a new version.
        code = _state_of(Path(getattr(sys.modules.get(type(module).__module__), "__file__", None) or ""))
        versions = sys.version, torch.__version__, transformers.__version__, _packages()
        key = hashlib.sha256(ascii((files, code, versions, *settings)).encode()).hexdigest()
        cache = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self._path = Path(cache, "tailrace", "self-checks", key)

    def read(self) -> Findings | None:
        try:
            checksum, _, data = self._path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != self._checksum(data):
            return None
        (way, *notes), vocab_size, uses = json.loads(data)
        if isinstance(way[0], str):
            way = ResumeMode(*way)
        else:
            specs = (AttentionSpec(*each) for each in way)
            way = [
                spec._replace(sinks=None if spec.sinks is None else np.array(spec.sinks, np.float32))
                for spec in specs
            ]
        return Findings(Deployment(way, *notes), vocab_size, uses)

    def write(self, findings: Findings) -> None:
        deployment = findings.deployment
        if "memory" in (deployment.why_not_paged + deployment.why_no_images).lower():
            return  # With more of it free, the next start may take a better path.
        data = json.dumps(findings, default=np.ndarray.tolist).encode()
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(self._checksum(data) + b"\n" + data)
            for path in sorted(self._path.parent.iterdir(), key=os.path.getmtime)[:-MOST_RECORDS]:
                path.unlink()

    def _checksum(self, data: bytes) -> bytes:
        return hashlib.sha256(self._path.name.encode() + data).hexdigest().encode()
