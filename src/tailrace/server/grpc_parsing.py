"""Bytes into a protobuf message, without letting one message take the server's memory or its event loop."""

import re
from functools import cache

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from tailrace.errors import InvalidRequestError

MAX_VALUES = 2**21
MAX_NESTED_MESSAGES = 2**16

# Whatever such a message holds, it is small beside the call that brings it.
_UNCOUNTED_BYTES = 256
# Once parsed. A list that grows leaves its shorter copies behind, so each figure is twice an item's size.
_VALUE_BYTES, _MESSAGE_BYTES = 32, 256
_PACKED_BYTES = {FieldDescriptor.CPPTYPE_INT64: 16, FieldDescriptor.CPPTYPE_UINT64: 16}
_OTHER_PACKED_BYTES = 8
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_CONTINUATION_BYTES = bytes(range(128, 256))
_RUN = 256
# Once parsed, these are no bigger than on the wire.
_UNCOUNTED_CONTENTS = frozenset(
    {
        FieldDescriptor.TYPE_STRING,
        FieldDescriptor.TYPE_BYTES,
        FieldDescriptor.TYPE_FLOAT,
        FieldDescriptor.TYPE_DOUBLE,
    }
)


def parse(kind: type[Message], data: bytes) -> Message:
    """A long message must have passed `parsed_overhead`."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise _invalid(kind) from None


def parsed_overhead(kind: type[Message], data: bytes) -> int:
    """The memory that the message's values will take, beyond their bytes. Raises if they are too many."""
    try:
        return 0 if len(data) <= _UNCOUNTED_BYTES else _count(kind.DESCRIPTOR, data)
    except (DecodeError, IndexError):
        raise _invalid(kind) from None


def _invalid(kind: type[Message]) -> InvalidRequestError:
    return InvalidRequestError(f"The message is not a valid {kind.DESCRIPTOR.name}.")


def _count(descriptor: Descriptor, data: bytes) -> int:
    """Two bytes can become a hundred, and the parser holds the GIL until it has made them all."""
    values = messages = packed_values = packed_bytes = 0
    unread = [(descriptor, 0, len(data))]
    while unread:
        descriptor, at, end = unread.pop()
        nested, packed = _fields_to_count(descriptor)
        while at < end:
            began = at
            # Both are nearly always one byte, and calls would take most of the time.
            tag, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
            values += 1
            if tag & 7 in (_VARINT, _LENGTH_DELIMITED):
                number, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
                if tag & 7 == _LENGTH_DELIMITED:
                    start, at = at, at + number
                    if tag >> 3 in nested:
                        messages += 1
                        unread.append((nested[tag >> 3], start, at))
                    elif tag >> 3 in packed:
                        count = len(data[start:at].translate(None, _CONTINUATION_BYTES))
                        values, packed_values = values + count, packed_values + count
                        packed_bytes += count * packed[tag >> 3]
                    elif values % _RUN == 0 and (run := _run_of_strings().match(data, began, end)):
                        at, values = run.end(), values + _RUN - 1
            elif tag & 7 in _FIXED_BYTES:
                at += _FIXED_BYTES[tag & 7]
            else:
                raise DecodeError
            if values > MAX_VALUES:
                raise InvalidRequestError(f"The message has over {MAX_VALUES} values.")
            if messages > MAX_NESTED_MESSAGES:
                raise InvalidRequestError(f"The message holds over {MAX_NESTED_MESSAGES} messages.")
        if at > end:
            raise DecodeError
    return (values - packed_values) * _VALUE_BYTES + packed_bytes + messages * _MESSAGE_BYTES


@cache
def _fields_to_count(descriptor: Descriptor) -> tuple[dict[int, Descriptor], dict[int, int]]:
    """By number: the types of its messages, and the memory for an item of each field that may be packed."""
    nested = {each.number: each.message_type for each in descriptor.fields if each.message_type is not None}
    return nested, {
        each.number: _PACKED_BYTES.get(each.cpp_type, _OTHER_PACKED_BYTES)
        for each in descriptor.fields
        if each.type not in _UNCOUNTED_CONTENTS
    }


@cache
def _run_of_strings() -> re.Pattern[bytes]:
    """`_RUN` short strings of one field. A long list is counted so at many times the speed of the loop."""
    string = b"(?>%b)" % b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(128))
    return re.compile(rb"([\x80-\xff]?[\0-\x7f])%b(?:\1%b){%d}" % (string, string, _RUN - 1), re.DOTALL)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for position in range(10):
        value |= (data[at + position] & 127) << 7 * position
        if data[at + position] < 128:
            return value, at + position + 1
    raise DecodeError
