"""Interprets the part of the pickle format that a state_dict needs.

Python's own unpickler can be kept from running code, but not from hashing, copying or printing an object
that is built from shared parts. A file of a few hundred bytes can then take all memory, or crash the process.
Here each opcode takes time and memory only in proportion to its own bytes and the items that it pops.
"""

import io
import os
import pickletools
import re
from collections.abc import Callable
from typing import Any, BinaryIO

MOST_BYTES = 2**25
# A tensor takes about 30.
MOST_OPCODES = 2**21

_LITERAL = re.compile(r"BININT\d?|INT|LONG\d?|BINFLOAT|(SHORT_)?BIN(UNICODE|STRING|BYTES)")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {each.name for each in pickletools.opcodes if _LITERAL.fullmatch(each.name)}


def unpickle(
    file: BinaryIO, find_global: Callable[[str, str], object], persistent_load: Callable[[Any], object]
) -> Any:
    """Leaves the file after the pickle. Only what `find_global` returns is called."""
    data = file.read(MOST_BYTES)
    stream = io.BytesIO(data)
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count > MOST_OPCODES:
            raise ValueError("its pickle is too long for a state_dict")
        match name := opcode.name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                below_marks.append(stack)
                stack = []
            case "TUPLE" | "APPENDS" | "SETITEMS":
                items, stack = stack, below_marks.pop()
                _collect(name, stack, items)
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                _collect("TUPLE", stack, _popped(stack, int(name[-1])))
            case "APPEND" | "SETITEM":
                _collect(f"{name}S", stack, _popped(stack, 1 if name == "APPEND" else 2))
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "GLOBAL" | "STACK_GLOBAL":
                module, member = _popped(stack, 2) if argument is None else argument.split(" ")
                stack.append(find_global(checked_key(module), checked_key(member)))
            case "REDUCE":
                function, arguments = _popped(stack, 2)
                if len(arguments) > 8:
                    raise ValueError("a call has too many arguments")
                stack.append(function(*arguments))
            case "BINPERSID":
                stack.append(persistent_load(stack.pop()))
            case "BUILD":  # A state_dict's attributes only hold the versions of its modules.
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"a state_dict has no opcode {name}")
    file.seek(stream.tell() - len(data), os.SEEK_CUR)
    return stack.pop()


def checked_key(key: Any) -> Any:
    """These alone are safe to hash and to print."""
    if (type(key) is str and len(key) <= 1000) or (type(key) is int and key.bit_length() <= 64):
        return key
    raise ValueError("it has a key that is neither a name nor a number")


def _popped(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _collect(name: str, stack: list[Any], items: list[Any]) -> None:
    if name == "TUPLE":
        stack.append(tuple(items))
    elif name == "APPENDS":
        stack[-1].extend(items)
    else:
        stack[-1].update(zip(map(checked_key, items[::2]), items[1::2], strict=True))
