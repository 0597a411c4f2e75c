"""The header of one GGUF file: its metadata, its table of tensors, and where each tensor lies.

The `gguf` package's reader takes seconds over a vocabulary, and trusts the file's counts.
"""

import math
import mmap
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tailrace.checkpoint.files import Settings, cut_short, refuse_lfs_pointer, unreadable
from tailrace.checkpoint.tensor import BY_CODE, SUPPORTED, UNSUPPORTED_NAMES, TensorRef
from tailrace.errors import CheckpointError

_MAGIC = b"GGUF"
_MAGICS_BEFORE_GGUF = (b"lmgg", b"fmgg", b"tjgg")
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_STRUCT_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# Far beyond any real file, and small enough that a damaged count cannot fill the memory.
_MAX_ENTRIES = 2**20
_MAX_ARRAY_ITEMS = 2**24
_MAX_STRING_BYTES = 2**28
_MAX_NAME_BYTES = 2**16 - 1
_MAX_DIMENSIONS = 4
# A first part's header holds the vocabulary and takes megabytes. The other parts' take kilobytes.
_FIRST_READ_BYTES = 2**18


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """Outermost axis first, which is the reverse of the file's order."""
    type_code: int
    offset: int
    """From the start of the data."""


class Header(NamedTuple):
    path: Path
    metadata: Settings
    entries: list[TensorEntry]
    alignment: int
    data_start: int
    file_size: int


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(64), os.fstat(file.fileno()).st_size)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Reader(path, data, len(data)).header()
    except OSError as error:
        raise unreadable(path, error) from None


def read_remote_header(path: Path, read_range: Callable[[int, int], tuple[bytes, int]]) -> Header:
    """For a file that is not yet downloaded to `path`. `read_range` also gives the size."""
    data, file_size = read_range(0, _FIRST_READ_BYTES)
    _check_start(path, data[:64], file_size)
    while True:
        try:
            return _Reader(path, data, file_size).header()
        except _EndsInHeaderError:
            if len(data) >= file_size:
                raise
        data += read_range(len(data), 4 * len(data))[0]


class _EndsInHeaderError(CheckpointError):
    """The bytes read so far end before the header does."""


def _check_start(path: Path, start: bytes, file_size: int) -> None:
    refuse_lfs_pointer(path, start)
    if start.startswith(_MAGICS_BEFORE_GGUF):
        raise CheckpointError(f"{path} is in the GGML format that came before GGUF. Convert the model again.")
    if not _MAGIC.startswith(start[:4]):
        raise CheckpointError(f"{path} is not a GGUF file: it starts with {start[:8]!r}.")
    if len(start) < 8:
        raise cut_short(path, file_size, 24)
    if int.from_bytes(start[4:8], "big") in (1, *_VERSIONS):
        raise CheckpointError(f"{path} is a big-endian GGUF file; only little-endian ones are supported.")
    if (version := int.from_bytes(start[4:8], "little")) not in _VERSIONS:
        raise CheckpointError(f"{path} has GGUF version {version}; versions 2 and 3 are supported.")


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap | bytes, file_size: int) -> None:
        self._path = path
        self._file_size = file_size
        self._data = data
        self._position = 8
        self._place = "its start"

    def header(self) -> Header:
        tensor_count = self._count("tensors", _MAX_ENTRIES)
        values: dict[str, Any] = {}
        for _ in range(self._count("keys", _MAX_ENTRIES)):
            key = self._text(_MAX_NAME_BYTES)
            self._place = f"key {key!r:.100}"
            if key in values:
                raise self._damaged("it appears twice")
            values[key] = self._value()
        entries = [self._tensor() for _ in range(tensor_count)]
        alignment = values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise CheckpointError(
                f"{self._path}: general.alignment is {alignment!r:.40}, not a power of two."
            )
        data_start = self._position + -self._position % alignment
        metadata = Settings(values, self._path)
        return Header(self._path, metadata, entries, alignment, data_start, self._file_size)

    def _tensor(self) -> TensorEntry:
        name = self._text(_MAX_NAME_BYTES)
        self._place = f"tensor {name!r:.100}"
        shape = self._numbers("Q", self._count("dimensions", _MAX_DIMENSIONS, "I"))[::-1]
        return TensorEntry(name, shape, self._number("I"), self._number("Q"))

    def _value(self) -> Any:
        kind = self._number("I")
        if kind == _STRING:
            return self._text(_MAX_STRING_BYTES)
        if kind != _ARRAY:
            return self._number(self._struct_code(kind))
        kind, count = self._number("I"), self._count("items", _MAX_ARRAY_ITEMS)
        return self._texts(count) if kind == _STRING else list(self._numbers(self._struct_code(kind), count))

    def _struct_code(self, kind: int) -> str:
        if kind not in _STRUCT_CODES:
            raise self._damaged("an array holds arrays" if kind == _ARRAY else f"{kind} is no type of value")
        return _STRUCT_CODES[kind]

    def _texts(self, count: int) -> list[str]:
        """`_text` inlined in a loop, because reading the vocabulary takes most of the time to open."""
        data, position, size = self._data, self._position, len(self._data)
        length_at = struct.Struct("<Q").unpack_from
        texts: list[str] = []
        try:
            for _ in range(count):
                [length] = length_at(data, position)
                end = position + 8 + length
                if end > size or length > _MAX_STRING_BYTES:
                    break
                texts.append(data[position + 8 : end].decode("utf-8", "replace"))
                position = end
        except struct.error:
            pass
        self._position = position
        if len(texts) < count:
            self._text(_MAX_STRING_BYTES)  # Raises, with the reason.
        return texts

    def _text(self, limit: int) -> str:
        return self._take(self._count("bytes of text", limit)).decode("utf-8", "replace")

    def _count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self._number(code)
        if count > limit:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self._take(layout.size))

    def _take(self, size: int) -> bytes:
        start, end = self._position, self._position + size
        if end > len(self._data):
            raise _EndsInHeaderError(
                f"{self._path} is cut short: it ends inside its header, near {self._place}. "
                "Download or copy it again."
            )
        self._position = end
        return self._data[start:end]

    def _damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._path} has a damaged header near {self._place}: {reason}.")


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
