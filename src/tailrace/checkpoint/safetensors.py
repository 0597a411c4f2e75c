"""The header of one safetensors file, checked so that its offsets can be read without further thought."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tailrace.checkpoint.files import cut_short, refuse_lfs_pointer, unreadable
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


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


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
