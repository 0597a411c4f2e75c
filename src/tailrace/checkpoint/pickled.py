"""Finds the tensors in a file of `torch.save`, without torch and without running the file's code.

A pickle can call only what `_find_global` gives it: a few functions that record their arguments.
"""

import io
import math
import os
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tailrace.checkpoint.files import cut_short, refuse_lfs_pointer, unreadable
from tailrace.checkpoint.tensor import ArrayRef, TensorRef
from tailrace.checkpoint.unpickling import checked_key, unpickle
from tailrace.errors import CheckpointError

_MOST_AXES = 16
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ENTRY = struct.Struct("<26xHH")  # The lengths of the name and of the extra field, which follow it.


class _Type(NamedTuple):
    dtype: str
    itemsize: int


_TYPES = {
    name: _Type(dtype, itemsize)
    for names, dtype, itemsize in (
        ("BFloat16Storage bfloat16", "bfloat16", 2),
        ("HalfStorage float16", "float16", 2),
        ("FloatStorage float32", "float32", 4),
        ("DoubleStorage float64", "F64", 8),
        ("LongStorage int64", "I64", 8),
        ("IntStorage int32", "I32", 4),
        ("ShortStorage int16", "I16", 2),
        ("CharStorage int8", "I8", 1),
        ("ByteStorage UntypedStorage uint8", "U8", 1),
        ("BoolStorage bool", "BOOL", 1),
        ("float8_e4m3fn", "F8_E4M3", 1),
        ("float8_e5m2", "F8_E5M2", 1),
        ("float8_e8m0fnu", "F8_E8M0", 1),
    )
    for name in names.split()
}


class _Storage(NamedTuple):
    key: str
    kind: _Type


class _View(NamedTuple):
    """A tensor. Its start and its strides count elements."""

    storage: str
    kind: _Type
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _find_global(path: Path, module: str, name: str) -> object:
    if module in ("torch", "torch.storage") and name in _TYPES:
        return _TYPES[name]
    match module, name:
        case "collections", "OrderedDict":
            return _ordered_dict
        case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
            return lambda storage, *layout: _View(storage.key, storage.kind, *layout[:3])
        case "torch._utils", "_rebuild_tensor_v3":
            return lambda storage, *layout: _View(storage.key, layout[5], *layout[:3])
        case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
            return lambda tensor, *_: tensor
    raise CheckpointError(
        f"{path} holds more than tensors: it asks for {f'{module}.{name}'!r:.200}, and a pickle's "
        "code is never run. Save the model's state_dict alone, or use safetensors."
    )


def _ordered_dict(pairs: Any = None) -> dict[Any, Any]:
    """Python 2 passed the items. They are used up, so that a pickle cannot have them copied many times."""
    if pairs is None:
        return {}
    items = {checked_key(key): value for key, value in pairs}
    pairs.clear()
    return items


def _load(file: BinaryIO, path: Path) -> tuple[Any, dict[str, int]]:
    """The next pickle's object, and the item size of each storage that it refers to."""
    itemsizes = {}

    def storage(saved: Any) -> _Storage:
        _, kind, key, _, _, *view = saved[:6]
        if any(view):
            raise ValueError("it has views of storages, as torch wrote them before 0.4")
        itemsizes[checked_key(key)] = kind.itemsize
        return _Storage(key, kind)

    return unpickle(file, partial(_find_global, path), storage), itemsizes


def read_pickled(path: Path) -> list[TensorRef]:
    try:
        with path.open("rb") as file:
            start = file.read(64)
            refuse_lfs_pointer(path, start)
            file.seek(0)
            state, places = (_read_zip if start.startswith(b"PK") else _read_legacy)(file, path)
            size = os.fstat(file.fileno()).st_size
        if (end := max((place.stop for place in places.values()), default=0)) > size:
            raise cut_short(path, size, end)
        views = {name: view for name, view in state.items() if type(name) is str and type(view) is _View}
        if not views:
            raise CheckpointError(f"{path} is not a state_dict: it has no tensors at its top level.")
        return _tensors(path, views, places, size)
    except OSError as error:
        raise unreadable(path, error) from None
    except CheckpointError:
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise CheckpointError(
            f"{path} is damaged or cut short, or torch.save did not write it: {error!s:.200}."
        ) from None


def _read_zip(file: BinaryIO, path: Path) -> tuple[Any, dict[str, range]]:
    """The unpickled object, and each storage's bytes in the file."""
    with zipfile.ZipFile(file) as archive:
        entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if any(each.compress_type != zipfile.ZIP_STORED for each in entries.values()):
            raise ValueError("its entries are compressed")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        # Reading the whole entry has zipfile check its CRC.
        state, itemsizes = _load(io.BytesIO(archive.read(entries["data.pkl"])), path)
    places = {}
    for key in itemsizes:
        entry = entries[f"data/{key}"]
        file.seek(entry.header_offset)
        start = entry.header_offset + _ZIP_ENTRY.size + sum(_ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size)))
        places[key] = range(start, start + entry.file_size)
    return state, places


def _read_legacy(file: BinaryIO, path: Path) -> tuple[Any, dict[str, range]]:
    """Before torch 1.6: five pickles, and then each storage after its count of elements."""
    if _load(file, path)[0] != _LEGACY_MAGIC:
        raise ValueError("it lacks torch's magic number")
    _version, _system, (state, itemsizes), (keys, _) = (_load(file, path) for _ in range(4))
    places = {}
    for key in map(checked_key, keys):
        (count,) = struct.unpack("<Q", file.read(8))
        places[key] = range(file.tell(), file.tell() + count * itemsizes[key])
        file.seek(places[key].stop)
    return state, places


def _tensors(
    path: Path, views: Mapping[str, _View], places: Mapping[str, range], file_size: int
) -> list[TensorRef]:
    tensors: list[TensorRef] = []
    copies: dict[_View, TensorRef] = {}
    copied = 0
    for name, view in views.items():
        tensor, span = _tensor(path, name, view, places[view.storage])
        if span is not None:
            if view not in copies:  # Tied matrices share a copy.
                if (copied := copied + tensor.nbytes) > 2 * file_size:
                    raise ValueError("its transposed tensors overlap, so that their copies dwarf it")
                copies[view] = _row_major(tensor, view, span)
            tensor = replace(copies[view], name=name)
        tensors.append(tensor)
    return tensors


def _tensor(path: Path, name: str, view: _View, place: range) -> tuple[TensorRef, int | None]:
    """If the tensor is not row-major, also the count of elements from its first to its last."""
    _, kind, start, shape, strides = view
    if (
        type(kind) is not _Type
        or not all(type(each) is tuple and len(each) <= _MOST_AXES for each in (shape, strides))
        or not all(type(each) is int and 0 <= each < 2**63 for each in (start, *shape, *strides))
    ):
        raise ValueError(f"tensor {name!r} has no valid type and shape")
    axes, count = list(zip(shape, strides, strict=True)), math.prod(shape)
    span = 1 + sum((size - 1) * stride for size, stride in axes) if count else 0
    if (start + max(span, count)) * kind.itemsize > len(place):
        raise ValueError(f"tensor {name!r} is larger than its storage")
    is_row_major = not count or all(
        size == 1 or stride == math.prod(shape[axis + 1 :]) for axis, (size, stride) in enumerate(axes)
    )
    offset = place.start + start * kind.itemsize
    tensor = TensorRef(name, path, offset, count * kind.itemsize, kind.dtype, shape)
    return tensor, None if is_row_major else span


def _row_major(tensor: TensorRef, view: _View, span: int) -> ArrayRef:
    """Checkpoints that were converted from TensorFlow hold their matrices transposed."""
    shape, itemsize = view.shape, view.kind.itemsize
    stored = np.memmap(tensor.path, f"u{itemsize}", "r", tensor.offset, (span,))
    strides = [stride * itemsize if size > 1 else 0 for size, stride in zip(shape, view.strides, strict=True)]
    data = np.ndarray(shape, stored.dtype, stored, strides=strides).copy().view(np.uint8)
    place = tensor.name, tensor.path, 0, data.nbytes, tensor.dtype, shape
    return ArrayRef(*place, data=data.reshape(shape[0], -1))
