"""Finds a checkpoint's weight files, checks their headers, and joins their tensors."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tailrace.checkpoint.files import Settings, check_inside, cut_short, refuse_lfs_pointer, unreadable
from tailrace.checkpoint.gguf.file_names import models_among
from tailrace.checkpoint.model_config import decoder_section
from tailrace.checkpoint.source import LocalFolder, Source
from tailrace.checkpoint.tensor import TensorRef
from tailrace.conversion import convert
from tailrace.errors import CheckpointError

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_FLOAT_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_BITS = {
    name: bits
    for bits, names in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "U16 I16 F16 BF16",
        32: "U32 I32 F32",
        64: "U64 I64 F64 C64",
    }.items()
    for name in names.split()
}


_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ENTRY_FILES = (_SINGLE_FILE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# TRL's value head, and RoPE's frequencies as older versions of transformers saved them.
_FOR_TRAINING = re.compile(r"v_head\.summary\.\w+|.*\.rotary_emb\.inv_freq")
EMBEDDING, HEAD = "embed_tokens", "lm_head"
_TRAINING_SHARD = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")


UNUSED = (0, 0)
"""The shape given for a module that never runs, so that an adapter's update of it cannot matter."""


class UnknownLayout(CheckpointError):
    """The tensors are not as a native target reads them, but transformers or PEFT may know them."""


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def read_tensors(path: Path) -> list[TensorRef]:
    if path.suffix != ".bin":
        return read_header(path)
    from tailrace.checkpoint.pickled import read_pickled

    return read_pickled(path)


def read_header(path: Path) -> list[TensorRef]:
    """The file's tensors, in the order of their data."""
    header, file_size = _header_bytes(path)
    data_start = 8 + len(header)
    tensors = [_tensor(path, name, entry, data_start) for name, entry in _entries(path, header).items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    _check_layout(path, tensors, data_start, file_size)
    return tensors


def _header_bytes(path: Path) -> tuple[bytes, int]:
    try:
        with path.open("rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            start = file.read(64)
            refuse_lfs_pointer(path, start)
            header_size = int.from_bytes(start[:8], "little")
            if header_size > _MAX_HEADER_BYTES:
                raise CheckpointError(
                    f"{path} is not a safetensors file: it starts with {start[:8]!r}, which is not a "
                    f"header size of up to {_MAX_HEADER_BYTES:,} bytes."
                )
            if 8 + header_size > file_size:
                raise cut_short(path, file_size, 8 + header_size)
            file.seek(8)
            return file.read(header_size), file_size
    except OSError as error:
        raise unreadable(path, error) from None


def _entries(path: Path, header: bytes) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise ValueError(f"'{key}' appears twice")
            values[key] = value
        return values

    try:
        entries = json.loads(header.decode(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header: {error}.") from None
    if not isinstance(entries, dict):
        raise CheckpointError(f"{path} has a damaged header: it is not a JSON object.")
    entries.pop("__metadata__", None)
    return entries


def _tensor(path: Path, name: str, fields: Any, data_start: int) -> TensorRef:
    try:
        entry = convert(fields, _Entry)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path} has a damaged header at tensor '{name}': {error}.") from None
    if entry.dtype not in _BITS:
        raise CheckpointError(f"Tensor '{name}' in {path} has the unknown type '{entry.dtype}'.")
    begin, end = entry.data_offsets
    if (end - begin) * 8 != math.prod(entry.shape) * _BITS[entry.dtype]:
        raise CheckpointError(
            f"Tensor '{name}' in {path} is given {end - begin} bytes, "
            f"which does not fit {entry.dtype} of shape {entry.shape}."
        )
    dtype = _FLOAT_NAMES.get(entry.dtype, entry.dtype)
    return TensorRef(name, path, data_start + begin, end - begin, dtype, entry.shape)


def _check_layout(path: Path, tensors: list[TensorRef], data_start: int, file_size: int) -> None:
    """The format requires the tensors to cover the data exactly."""
    position, previous = data_start, ""
    for tensor in tensors:
        if tensor.offset < position:
            raise CheckpointError(f"Tensors '{previous}' and '{tensor.name}' overlap in {path}.")
        if tensor.offset > position:
            raise CheckpointError(f"{path} has a gap before tensor '{tensor.name}'.")
        position, previous = position + tensor.nbytes, tensor.name
    if position > file_size:
        raise cut_short(path, file_size, position)
    if position < file_size:
        raise CheckpointError(f"{path} has {file_size - position:,} bytes after its last tensor.")


def entry_file(source: Source, config: Settings) -> str | None:
    """The file or index that transformers starts from. Safetensors win, and then a single file."""
    names = source.file_names()
    if isinstance(source, LocalFolder) and (
        name := min(filter(_TRAINING_SHARD.fullmatch, names), default="")
    ):
        raise CheckpointError(
            f"{source.name} holds {name}, part of a distributed training checkpoint, which transformers "
            "prefers to any other weights. Load it with transformers and save it to a new folder."
        )
    if (named := config.value("transformers_weights", str | None, None)) is None:
        return next((name for name in _ENTRY_FILES if name in names), None)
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
    if not name.endswith(".json"):
        return {tensor.name: tensor for tensor in read_tensors(source.folder / name)}
    index = source.folder / name
    shard_of: dict[str, str] = Settings.read(index).value("weight_map", dict[str, str])
    if not (shards := sorted(set(shard_of.values()))):
        raise CheckpointError(f"{index} lists no tensors.")
    for shard in shards:
        check_inside(index, shard)
    source.fetch(shards)
    return _join_shards(source.folder, index, shard_of)


def is_tied(config: Settings) -> bool:
    return bool(config.get("tie_word_embeddings", decoder_section(config).get("tie_word_embeddings")))


def without_extras(tensors: Mapping[str, TensorRef], config: Settings) -> dict[str, TensorRef]:
    """Drops what a trainer saves beside the model's own tensors, and transformers ignores."""
    kept = {name: tensor for name, tensor in tensors.items() if not _FOR_TRAINING.fullmatch(name)}
    # A pickle lists a tied matrix under both of its names. Loading both would take twice the memory.
    if (head := kept.get(f"{HEAD}.weight")) and type(head) is TensorRef and is_tied(config):
        tables = (tensor for name, tensor in kept.items() if name.endswith(f"{EMBEDDING}.weight"))
        if any(replace(table, name=head.name) == head for table in tables):
            del kept[head.name]
    return kept


def other_formats(source: Source) -> str:
    """A sentence about files that we do not load, to follow an error about one that is missing."""
    names = sorted(source.file_names())

    def first(*suffixes: str) -> str | None:
        return next((name for name in names if name.endswith(suffixes) and "training_args" not in name), None)

    if any(name in names for name in _ENTRY_FILES):
        return ""
    if models := models_among(names):
        return f" To load one of its GGUF models, name it: {source.name}:{next(iter(models))}."
    if name := first(".safetensors", ".bin", ".pt", ".pth", ".ckpt"):
        return f" It has {name}, but only the layout that transformers saves is read."
    return ""


def _join_shards(folder: Path, index: Path, shard_of: dict[str, str]) -> dict[str, TensorRef]:
    tensors: dict[str, TensorRef] = {}
    for shard in sorted(set(shard_of.values())):
        for tensor in read_tensors(folder / shard):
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
