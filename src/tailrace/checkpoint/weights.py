"""Finds a checkpoint's weight files and joins their tensors into one table."""

from pathlib import Path, PurePosixPath

from tailrace.checkpoint.gguf.file_names import models_among
from tailrace.checkpoint.safetensors import read_header
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.source import Source
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def find_tensors(source: Source) -> dict[str, TensorRef]:
    """A single file wins over an index, as in transformers."""
    names = source.file_names()
    if _SINGLE_FILE in names:
        source.fetch([_SINGLE_FILE])
        return {tensor.name: tensor for tensor in read_header(source.folder / _SINGLE_FILE)}
    if _INDEX not in names:
        raise CheckpointError(f"{source.name} has no {_SINGLE_FILE} or {_INDEX}.{other_formats(source)}")
    source.fetch([_INDEX])
    index = source.folder / _INDEX
    shard_of: dict[str, str] = Settings.read(index).value("weight_map", dict[str, str])
    shards = sorted(set(shard_of.values()))
    _check_shard_names(index, shards)
    source.fetch(shards)
    return _join_shards(index, shards, shard_of)


def other_formats(source: Source) -> str:
    """A sentence about files that we do not load, to follow an error about one that is missing."""
    names = sorted(source.file_names())

    def first(*suffixes: str) -> str | None:
        return next((name for name in names if name.endswith(suffixes) and "training_args" not in name), None)

    if "adapter_config.json" in names:
        return " It holds an adapter (adapter_config.json): give it to its base model in lora_config."
    if _SINGLE_FILE in names or _INDEX in names:
        return ""
    if models := models_among(names):
        return f" To load one of its GGUF models, name it: {source.name}:{next(iter(models))}."
    if name := first(".safetensors"):
        return f" It has {name}, but only the layout that transformers saves is read."
    if name := first(".bin", ".pt", ".pth", ".ckpt"):
        return f" It has {name}, but pickled weights can run code and are not read: convert to safetensors."
    return ""


def _check_shard_names(index: Path, shards: list[str]) -> None:
    if not shards:
        raise CheckpointError(f"{index} lists no tensors.")
    for shard in shards:
        # Judged by name, not by real path: every file in the hub cache is a link out of its folder.
        path = PurePosixPath(shard)
        if path.is_absolute() or ".." in path.parts or not path.parts or not shard.isprintable():
            raise CheckpointError(f"{index} names {shard!r}, which is not a file inside the model's folder.")


def _join_shards(index: Path, shards: list[str], shard_of: dict[str, str]) -> dict[str, TensorRef]:
    tensors: dict[str, TensorRef] = {}
    for shard in shards:
        for tensor in read_header(index.parent / shard):
            if tensor.name in tensors:
                raise CheckpointError(
                    f"Tensor '{tensor.name}' is in both {tensors[tensor.name].path} and {tensor.path}."
                )
            tensors[tensor.name] = tensor
    for name, shard in shard_of.items():
        if name not in tensors or tensors[name].path != index.parent / shard:
            raise CheckpointError(f"{index} puts tensor '{name}' in {shard}, which does not hold it.")
    for name, tensor in tensors.items():
        if name not in shard_of:
            raise CheckpointError(f"{tensor.path} holds tensor '{name}', which {index.name} does not list.")
    return tensors
