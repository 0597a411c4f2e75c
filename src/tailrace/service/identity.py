"""All that decides the bytes of a model's KV blocks. Servers may exchange blocks only if it is the same."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tailrace import host
from tailrace.backends.interface import BackendInfo
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.files import unreadable
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.version import __version__

_SLICE_BYTES = 8 * 2**20
# They tell where and by what a config was saved.
_IDLE_CONFIG_KEYS = ("_name_or_path", "transformers_version")
_REFUSAL = "cache_transceiver_config cannot be used with"


def refuse_what_keeps_its_blocks(args: LlmArgs) -> None:
    """Before the weights load, with the backend settled."""
    if args.backend in ("autodeploy", "mocker"):
        raise ConfigError(f"{_REFUSAL} the backend '{args.backend}': only native targets hand over blocks.")


def identity_of(checkpoint: Checkpoint, info: BackendInfo) -> dict[str, str]:
    """Reads every weight again. An adapter and a salt belong to a request, and are no part of it."""
    if info.task != "generate" or not info.block_format:
        raise ConfigError(f"{_REFUSAL} {checkpoint.name!r}: it does not generate text from a KV cache.")
    config = {key: value for key, value in checkpoint.config.items() if key not in _IDLE_CONFIG_KEYS}
    return {
        "Tailrace version": __version__,
        "weights": _digest_of(checkpoint.weight_files()),
        "config": hashlib.sha256(json.dumps(config, sort_keys=True, default=repr).encode()).hexdigest(),
        **info.block_format,
    }


def differences(first: dict[str, str], second: dict[str, str]) -> str:
    """To follow "differ in"."""
    return ", ".join(
        f"{name} ({first.get(name)!s:.300} and {second.get(name)!s:.300})"
        for name in first | second
        if first.get(name) != second.get(name)
    )


def _digest_of(paths: list[Path]) -> str:
    slices = [(path, start) for path in paths for start in range(0, path.stat().st_size, _SLICE_BYTES)]
    with ThreadPoolExecutor(host.default_threads()[0], "tailrace-digest") as pool:
        return hashlib.sha256(b"".join(pool.map(_digest_of_slice, slices))).hexdigest()


def _digest_of_slice(place: tuple[Path, int]) -> bytes:
    path, start = place
    try:
        with path.open("rb") as file:
            file.seek(start)
            return hashlib.sha256(file.read(_SLICE_BYTES)).digest()
    except OSError as error:
        raise unreadable(path, error) from None
