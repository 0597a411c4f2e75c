"""Bytes into a protobuf message, without letting one message take the server's memory or its event loop."""

import re
from functools import cache, partial

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from tailrace.errors import InvalidRequestError
from tailrace.protocols.offload import big_work, run_on

MAX_VALUES = 2**21
MAX_NESTED_MESSAGES = 2**16

# Too small to pass either limit.
_INLINE_BYTES = 2 * MAX_NESTED_MESSAGES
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


async def parse(kind: type[Message], data: bytes, is_probe: bool = False) -> Message:
    try:
        if len(data) > _INLINE_BYTES:
            if is_probe:  # It needs no key, so it must cost nothing.
                raise InvalidRequestError(f"A health probe may have at most {_INLINE_BYTES} bytes.")
            await run_on(big_work, partial(_check_counts, kind.DESCRIPTOR, data))
        return kind.FromString(data)
    except (DecodeError, IndexError):
        raise InvalidRequestError(f"The message is not a valid {kind.DESCRIPTOR.name}.") from None


def _check_counts(descriptor: Descriptor, data: bytes) -> None:
    """Two bytes can become a hundred, and the parser holds the GIL until it has made them all."""
    values = messages = 0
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
                        values += len(data[start:at].translate(None, _CONTINUATION_BYTES))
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


@cache
def _fields_to_count(descriptor: Descriptor) -> tuple[dict[int, Descriptor], set[int]]:
    """By number: the types of its messages, and the fields that may be packed integers."""
    nested = {each.number: each.message_type for each in descriptor.fields if each.message_type is not None}
    return nested, {each.number for each in descriptor.fields if each.type not in _UNCOUNTED_CONTENTS}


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
