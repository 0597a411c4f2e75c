"""Finds a checkpoint's weight files and joins their tensors into one table."""

import re
from pathlib import Path

from tailrace.checkpoint.files import check_inside
from tailrace.checkpoint.gguf.file_names import models_among
from tailrace.checkpoint.safetensors import read_header
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.source import LocalFolder, Source
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TRAINING_SHARD = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")


def entry_file(source: Source, config: Settings) -> str | None:
    """The safetensors file or index that transformers starts from. A single file wins over an index."""
    names = source.file_names()
    if isinstance(source, LocalFolder) and (
        name := min(filter(_TRAINING_SHARD.fullmatch, names), default="")
    ):
        raise CheckpointError(
            f"{source.name} holds {name}, part of a distributed training checkpoint, which transformers "
            "prefers to any other weights. Load it with transformers and save it to a new folder."
        )
    if (named := config.value("transformers_weights", str | None, None)) is None:
        return next((name for name in (_SINGLE_FILE, _INDEX) if name in names), None)
    check_inside(config.origin, named)
    if not named.endswith((".safetensors", ".safetensors.index.json")):
        raise CheckpointError(
            f"{config.origin}: 'transformers_weights' must name safetensors, not {named!r}."
        )
    return str(named)


def find_tensors(source: Source, config: Settings) -> dict[str, TensorRef]:
    if (name := entry_file(source, config)) is None:
        raise CheckpointError(f"{source.name} has no {_SINGLE_FILE} or {_INDEX}.{other_formats(source)}")
    source.fetch([name])
    if name.endswith(".safetensors"):
        return {tensor.name: tensor for tensor in read_header(source.folder / name)}
    index = source.folder / name
    shard_of: dict[str, str] = Settings.read(index).value("weight_map", dict[str, str])
    if not (shards := sorted(set(shard_of.values()))):
        raise CheckpointError(f"{index} lists no tensors.")
    for shard in shards:
        check_inside(index, shard)
    source.fetch(shards)
    return _join_shards(source.folder, index, shard_of)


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


def _join_shards(folder: Path, index: Path, shard_of: dict[str, str]) -> dict[str, TensorRef]:
    tensors: dict[str, TensorRef] = {}
    for shard in sorted(set(shard_of.values())):
        for tensor in read_header(folder / shard):
            if tensor.name in tensors:
                raise CheckpointError(
                    f"Tensor '{tensor.name}' is in both {tensors[tensor.name].path} and {tensor.path}."
                )
            tensors[tensor.name] = tensor
    for name, shard in shard_of.items():
        if name not in tensors or tensors[name].path != folder / shard:
            raise CheckpointError(f"{index} puts tensor '{name}' in {shard}, which does not hold it.")
    for name, tensor in tensors.items():
        if name not in shard_of:
            raise CheckpointError(f"{tensor.path} holds tensor '{name}', which {index.name} does not list.")
    return tensors
