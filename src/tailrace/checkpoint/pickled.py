"""Finds the tensors in a file of `torch.save`, without torch and without running the file's code.

A pickle can call only what `find_class` gives it. Here that is a few functions that record their arguments.
"""

import io
import math
import os
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tailrace.checkpoint.files import cut_short, refuse_lfs_pointer, unreadable
from tailrace.checkpoint.tensor import ArrayRef, TensorRef
from tailrace.errors import CheckpointError

_MAX_PICKLE_BYTES = 100_000_000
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


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, path: Path) -> None:
        # The unpickler allocates what a length or a memo index asks for, so they are checked first.
        data = file.read(_MAX_PICKLE_BYTES)
        stream = io.BytesIO(data)
        for opcode, argument, _ in pickletools.genops(stream):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
                raise ValueError("a memo index is out of range")
        file.seek(stream.tell() - len(data), os.SEEK_CUR)
        super().__init__(io.BytesIO(data))
        self._path = path
        self.itemsizes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Each function is made anew, since a pickle can set attributes on what it is given."""
        if module in ("torch", "torch.storage") and name in _TYPES:
            return _TYPES[name]
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, *layout: _View(*storage, *layout[:3])
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda storage, *layout: _View(storage.key, layout[5], *layout[:3])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
        raise CheckpointError(
            f"{self._path} holds more than tensors: it asks for {f'{module}.{name}'!r:.200}, and a pickle's "
            "code is never run. Save the model's state_dict alone, or use safetensors."
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, kind, key, _, _, *view = saved
        if any(view):
            raise ValueError("it has views of storages, as torch wrote them before 0.4")
        self.itemsizes[key] = kind.itemsize
        return _Storage(key, kind)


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
        return [_tensor(path, name, view, places[view.storage]) for name, view in views.items()]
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
        unpickler = _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), path)
    state, places = unpickler.load(), {}
    for key in unpickler.itemsizes:
        entry = entries[f"data/{key}"]
        file.seek(entry.header_offset)
        start = entry.header_offset + _ZIP_ENTRY.size + sum(_ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size)))
        places[key] = range(start, start + entry.file_size)
    return state, places


def _read_legacy(file: BinaryIO, path: Path) -> tuple[Any, dict[str, range]]:
    """Before torch 1.6: five pickles, and then each storage after its count of elements."""
    if _Unpickler(file, path).load() != _LEGACY_MAGIC:
        raise ValueError("it lacks torch's magic number")
    _version, _system = (_Unpickler(file, path).load() for _ in range(2))
    unpickler = _Unpickler(file, path)
    state, places = unpickler.load(), {}
    for key in _Unpickler(file, path).load():
        (count,) = struct.unpack("<Q", file.read(8))
        places[key] = range(file.tell(), file.tell() + count * unpickler.itemsizes[key])
        file.seek(places[key].stop)
    return state, places


def _tensor(path: Path, name: str, view: _View, place: range) -> TensorRef:
    shape, (dtype, itemsize) = tuple(view.shape), view.kind
    if view.kind not in _TYPES.values() or not all(
        type(each) is int and each >= 0 for each in (view.start, *shape, *view.strides)
    ):
        raise ValueError(f"tensor {name!r} has no valid type and shape")
    axes, count = list(zip(shape, view.strides, strict=True)), math.prod(shape)
    span = 1 + sum((size - 1) * stride for size, stride in axes) if count else 0
    if (view.start + max(span, count)) * itemsize > len(place):
        raise ValueError(f"tensor {name!r} is larger than its storage")
    offset = place.start + view.start * itemsize
    is_row_major = all(
        size == 1 or stride == math.prod(shape[axis + 1 :]) for axis, (size, stride) in enumerate(axes)
    )
    if is_row_major or not count:
        return TensorRef(name, path, offset, count * itemsize, dtype, shape)
    # Checkpoints that were converted from TensorFlow hold their matrices transposed.
    stored = np.fromfile(path, f"u{itemsize}", span, offset=offset)
    strides = [stride * itemsize if size > 1 else 0 for size, stride in axes]
    data = np.ndarray(shape, stored.dtype, stored, strides=strides).copy().view(np.uint8)
    return ArrayRef(name, path, 0, data.nbytes, dtype, shape, data=data.reshape(shape[0], -1))
