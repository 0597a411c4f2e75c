"""Walks a client package's request types beside our schemas, to find what we have not placed.

A field is placed once its schema declares it: with a type if it is honoured, as `Any` or with a type that
nothing reads if it is accepted, and with `unsupported` if it is refused. That an `Extensible` schema would
pass over a key does not place it, since nobody has then asked whether it changes the output.
"""

from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from typing_extensions import get_type_hints, is_typeddict

from tailrace.protocols.schemas import Schema

_TAG_FIELDS = "type", "role"


def unplaced(theirs, ours):
    """The paths that the TypedDict `theirs` has and the schema `ours` lacks.

    A field is `messages[].name`, and a value of a Literal is `messages[].role=function`. So is a kind of
    object that no member of our union stands for, whose own fields are then not listed.
    """
    return set(_walk(theirs, ours, "", frozenset()))


def _walk(theirs, ours, path, ancestors):
    members = _members(ours)
    if Any in members:
        return
    for member in _members(theirs):
        if is_typeddict(member):
            if member not in ancestors:
                yield from _walk_object(member, members, path, ancestors | {member})
        elif get_origin(member) is Literal:
            yield from (f"{path}={value}" for value in get_args(member) if not _takes(members, value))
        elif (item := _item_of(member)) is not None:
            items = [each for each in map(_item_of, members) if each is not None]
            yield from _walk(item, Union[tuple(items)], f"{path}[]", ancestors) if items else [f"{path}[]"]  # noqa: UP007


def _walk_object(theirs, members, path, ancestors):
    if any(each is dict or get_origin(each) is dict for each in members):
        return
    prefix, hints = f"{path}." if path else "", get_type_hints(theirs)
    schemas = [each for each in members if isinstance(each, type) and issubclass(each, Schema)]
    tag_field = next((each.__struct_config__.tag_field for each in schemas), None)
    kind_field = tag_field or next((name for name in _TAG_FIELDS if _values(hints.get(name))), None)
    if not schemas:
        yield path
    for kind in _values(hints.get(kind_field)) or [None]:
        matching = [each for each in schemas if _stands_for(each, kind_field, kind)]
        if schemas and not matching:
            yield f"{prefix}{kind_field}={kind}"
        # Of the schemas that an object without a tag may be, the closest is the one that is meant.
        yield from min(
            (list(_walk_fields(hints, each, prefix, ancestors)) for each in matching), key=len, default=[]
        )


def _walk_fields(hints, schema, prefix, ancestors):
    fields = _fields(schema)
    for name, hint in hints.items():
        if name in fields:
            yield from _walk(hint, fields[name], prefix + name, ancestors)
        elif name != schema.__struct_config__.tag_field:
            yield prefix + name


def _stands_for(schema, kind_field, kind):
    if kind is None:
        return True
    if (tag := schema.__struct_config__.tag) is not None:
        return tag == kind
    return _takes(_members(_fields(schema).get(kind_field, Any)), kind)


def _fields(schema):
    return {field.encode_name: field.type for field in msgspec.structs.fields(schema)}


def _takes(members, value):
    return any(each in (Any, type(value)) or value in _values(each) for each in members)


def _values(hint):
    return [value for each in _members(hint) if get_origin(each) is Literal for value in get_args(each)]


def _item_of(member):
    """The type of a list's items, or None for anything else."""
    origin = get_origin(member)
    is_list = isinstance(origin, type) and issubclass(origin, Iterable) and not issubclass(origin, Mapping)
    return get_args(member)[0] if is_list else None


def _members(hint):
    if get_origin(hint) is Annotated:
        return _members(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [member for each in get_args(hint) for member in _members(each)]
    if hasattr(hint, "__value__"):  # A `TypeAliasType`, which the packages use for recursive types.
        return _members(hint.__value__)
    return [] if hint is NoneType else [hint]
