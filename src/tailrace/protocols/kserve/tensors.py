"""Tensors in KServe's raw layout, checked against their shapes and made from or into lists of values."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tailrace.errors import InvalidRequestError

MAX_RANK = 32
# These become a Python object each, unlike numbers in raw form.
MAX_LISTED_ELEMENTS = 2**20

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype("<u2"),  # The upper half of an FP32.
}
DATATYPES = (*_DTYPES, "BYTES")
_LENGTH_BYTES = 4


class Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: bytes
    """Little-endian and row-major. Each element of BYTES follows its length, which takes 4 bytes."""

    def values(self) -> list[Any]:
        """Flat."""
        if self.datatype == "BYTES":
            return _unpack_strings(self.name, self.data, math.prod(self.shape))
        array = np.frombuffer(self.data, _DTYPES[self.datatype])
        return list((_from_bfloat16(array) if self.datatype == "BF16" else array).tolist())

    def texts(self) -> list[str]:
        try:
            return [value.decode() for value in self.values()]
        except UnicodeDecodeError as error:
            raise tensor_error(self.name, f"is not UTF-8, from byte {error.start} of an element") from None


class SentTensor(NamedTuple):
    """As the client described it, with nothing checked."""

    name: str
    datatype: str
    shape: Sequence[int]
    contents: bytes | Sequence[Any]
    """Raw, or a flat list of values."""


def tensor_error(name: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"The tensor {name[:100]!r} {problem}.", name[:100])


def pack_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join([len(each).to_bytes(_LENGTH_BYTES, "little") + each for each in strings])


def check_datatype(name: str, datatype: str) -> None:
    if datatype not in DATATYPES:
        raise tensor_error(name, f"has the datatype {datatype[:100]!r}, not one of {', '.join(DATATYPES)}")


def checked_tensors(sent: Sequence[SentTensor]) -> dict[str, Tensor]:
    """Sizes come from the contents, never from a shape, so a false shape allocates nothing."""
    counts = [_checked_count(each) for each in sent]
    listed = sum(
        count
        for each, count in zip(sent, counts, strict=True)
        if each.datatype == "BYTES" or not isinstance(each.contents, bytes)
    )
    if listed > MAX_LISTED_ELEMENTS:
        raise InvalidRequestError(
            f"The inputs have {listed} elements that are BYTES or not in raw form; "
            f"the limit is {MAX_LISTED_ELEMENTS}."
        )
    tensors = {}
    for (name, datatype, shape, contents), count in zip(sent, counts, strict=True):
        if name in tensors:
            raise tensor_error(name, "is given twice")
        if not isinstance(contents, bytes):
            contents = _pack(name, datatype, list(contents))
        elif datatype == "BYTES":
            _unpack_strings(name, contents, count)
        elif datatype == "BOOL" and np.frombuffer(contents, np.uint8).max(initial=0) > 1:
            raise tensor_error(name, "is BOOL, but holds a byte other than 0 and 1")
        tensors[name] = Tensor(name, datatype, tuple(shape), contents)
    return tensors


def _checked_count(tensor: SentTensor) -> int:
    name, datatype, shape, contents = tensor
    if not name:
        raise InvalidRequestError("An input has no name.")
    check_datatype(name, datatype)
    if len(shape) > MAX_RANK:
        raise tensor_error(name, f"has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if not all(0 <= size < 2**63 for size in shape):
        raise tensor_error(name, "has a dimension that is negative or does not fit in 63 bits")
    count, size = math.prod(shape), len(contents)
    if not isinstance(contents, bytes):
        fits, needed = size == count, f"{count} elements"
    elif datatype == "BYTES":
        fits, needed = size >= count * _LENGTH_BYTES, f"at least {count * _LENGTH_BYTES} bytes"
    else:
        exact = count * _DTYPES[datatype].itemsize
        fits, needed = size == exact, f"{exact} bytes"
    if not fits:
        raise tensor_error(
            name, f"is {datatype} of shape {list(shape)}, so it needs {needed}, but has {size}"
        )
    return count


def _unpack_strings(name: str, data: bytes, count: int) -> list[bytes]:
    strings, end = [], 0
    for position in range(count):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise tensor_error(name, f"ends inside element {position}; each is a 4-byte length and its bytes")
        strings.append(data[start:end])
    if end < len(data):
        raise tensor_error(name, f"has {len(data) - end} bytes beyond the {count} elements of its shape")
    return strings


def _pack(name: str, datatype: str, values: list[Any]) -> bytes:
    is_float = datatype.startswith(("FP", "BF"))
    kinds: dict[str, set[type]] = {"BYTES": {str, bytes}, "BOOL": {bool}}
    if wrong := set(map(type, values)) - kinds.get(datatype, {int, float} if is_float else {int}):
        value = next(value for value in values if type(value) in wrong)
        raise tensor_error(name, f"is {datatype}, but holds {value!r:.100}")
    if datatype == "BYTES":
        return pack_strings(value.encode() if isinstance(value, str) else value for value in values)
    dtype = _DTYPES[datatype]
    try:
        # NumPy 1 wraps an integer around, with only a warning.
        if "INT" in datatype and values:
            limits = np.iinfo(dtype)
            if min(values) < limits.min or max(values) > limits.max:
                raise OverflowError
        with np.errstate(over="raise"):
            return (_to_bfloat16(values) if datatype == "BF16" else np.array(values, dtype)).tobytes()
    except (OverflowError, FloatingPointError):
        raise tensor_error(name, f"holds a number outside the range of {datatype}") from None


def _from_bfloat16(halves: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return np.frombuffer(halves.astype("<u4") << 16, "<f4")


def _to_bfloat16(values: list[float]) -> np.ndarray[Any, Any]:
    """Rounds to the nearest, and ties to even. The values come from JSON, so they are finite."""
    bits = np.array(values, "<f4").view("<u4")
    halves: np.ndarray[Any, Any] = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")
    if np.isinf(_from_bfloat16(halves)).any():
        raise OverflowError
    return halves
