"""Where the tensors of one GGUF file lie, checked so that they can be read without further thought."""

import math

from tailrace.checkpoint.files import cut_short
from tailrace.checkpoint.gguf.header import Header, TensorEntry
from tailrace.checkpoint.gguf.tensor_types import BY_CODE, SUPPORTED, UNSUPPORTED_NAMES
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError


def locate_tensors(header: Header) -> list[TensorRef]:
    """Under their GGUF names, in the order of their data. Only padding may lie between them."""
    path = header.path
    tensors = sorted((_locate(header, entry) for entry in header.entries), key=lambda tensor: tensor.offset)
    end, previous = header.data_start, ""
    for tensor in tensors:
        if tensor.offset < end:
            raise CheckpointError(f"Tensors {previous!r} and {tensor.name!r} overlap in {path}.")
        if tensor.offset - end >= header.alignment:
            raise CheckpointError(f"{path} has a gap before tensor {tensor.name!r}.")
        end, previous = tensor.offset + tensor.nbytes, tensor.name
    if tensors and end > header.file_size:
        raise cut_short(path, header.file_size, end)
    if header.file_size - end >= header.alignment:
        raise CheckpointError(f"{path} has {header.file_size - end:,} bytes after its last tensor.")
    return tensors


def _locate(header: Header, entry: TensorEntry) -> TensorRef:
    subject = f"Tensor {entry.name!r} in {header.path}"
    kind = BY_CODE.get(entry.type_code)
    if kind is None:
        name = UNSUPPORTED_NAMES.get(entry.type_code, f"number {entry.type_code}")
        raise CheckpointError(
            f"{subject} has type {name}; supported: {', '.join(kind.name for kind in SUPPORTED)}."
        )
    if not entry.shape or 0 in entry.shape:
        raise CheckpointError(f"{subject} is empty: its shape is {list(entry.shape)}.")
    if entry.shape[-1] % kind.block_values:
        raise CheckpointError(
            f"{subject} has rows of {entry.shape[-1]} values, "
            f"which do not divide into {kind.name} blocks of {kind.block_values}."
        )
    if entry.offset % header.alignment:
        raise CheckpointError(f"{subject} is not aligned to {header.alignment} bytes.")
    nbytes = math.prod(entry.shape) // kind.block_values * kind.block_bytes
    offset = header.data_start + entry.offset
    return TensorRef(entry.name, header.path, offset, nbytes, kind.dtype, entry.shape)
