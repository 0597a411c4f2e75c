"""Decodes a JSON body and converts it to the Struct that is its schema.

msgspec's own typed decoding is not used for the objects, because clients need more than it allows: null means
absent, an unknown field passes if it is null, 16.0 is an integer, and an error has the field's path as its
`param`. So each annotation is compiled once into a converter that follows these rules.
"""

import codecs
import difflib
import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import accumulate
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.types import MAX_COUNT, checked_integer, invalid, require_neutral

MAX_NESTING = 64
MAX_CONTAINERS = 2**18
# A number takes about 40 bytes once it is decoded.
MAX_VALUES = 2**21

# A client's own key may well resemble a name as short as `id` or `name`.
_SHORT_NAME = 6
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_FIELD_AT_END = re.compile(rb'"(\w{1,64})"\s*:\s*-?$')
_LONE_SURROGATE = re.compile(rb"\\u[dD][89abAB]\w\w(?!\\u[dD][c-fC-F])")
_TYPE_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "a list",
    dict: "an object",
}

Json = dict[str, Any]
Converter = Callable[[str, Any], Any]
"""Takes a value's path in the request and the value as it was decoded."""
OnUnknown = Callable[[Iterable[str]], None] | None
"""If given, it is told the names of the unknown top-level fields, which are then passed over."""


class Schema(msgspec.Struct, omit_defaults=True):
    """A request, or an object within one."""

    @classmethod
    def is_implied_by(cls, untagged: Json) -> bool:
        """For a member of a tagged union: whether an object that leaves out the tag is one of these."""
        return False

    def given(self) -> Json:
        """The fields that are not None."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}


class Cacheable(Schema, kw_only=True):
    """An object that clients may mark for caching. The prefix cache needs no marks, so they are ignored."""

    cache_control: Any = None
    prompt_cache_breakpoint: Any = None


class Extensible(Cacheable, kw_only=True):
    """An object of a conversation, on which clients keep keys of their own, such as ids and timestamps.

    No model would be shown those, so they are passed over. Another spelling of a field that is absent, such
    as `toolCalls`, is still refused, because part of the conversation would be lost with it.
    """


Value = TypeVar("Value")
AnySchema = TypeVar("AnySchema", bound=Schema)


def rule(apply: Callable[[Converter, str, Any], Any], **json_schema: Any) -> msgspec.Meta:
    """For `Annotated`. `apply` replaces the type's converter, which it gets as its first argument."""
    return msgspec.Meta(extra={"rule": apply}, extra_json_schema=json_schema)


def unsupported(*neutral: object) -> msgspec.Meta:
    """A feature that we lack. It is refused unless it has one of the values that turn it off."""

    def check(_: Converter, path: str, value: Any) -> Any:
        require_neutral(path, value, *neutral)
        return value

    return rule(check, enum=[*neutral, None])


def between(low: int, high: int = MAX_COUNT) -> msgspec.Meta:
    return rule(lambda _, path, value: checked_integer(path, value, low, high), minimum=low, maximum=high)


def at_most(limit: int) -> msgspec.Meta:
    """A list is counted before it is converted: converting all that a body can hold would take seconds."""

    def count(convert: Converter, path: str, items: Any) -> Any:
        if isinstance(items, list) and len(items) > limit:
            raise InvalidRequestError(f"'{path}' has {len(items)} items, over the limit of {limit}.", path)
        return convert(path, items)

    return rule(count, maxItems=limit)


def _blame_whole_field(convert: Converter, path: str, value: Any) -> Any:
    try:
        return convert(path, value)
    except InvalidRequestError as error:
        raise InvalidRequestError(str(error), path) from None


ONE_PARAM = rule(_blame_whole_field)
"""An error anywhere inside the field has the field itself as its `param`. The message has the full path."""

CHECKED_LATER = rule(lambda _, path, value: value)
"""The value is passed on as it came, to code whose errors state its limits, such as `SamplingParams`."""

Unchecked = Annotated[Value | None, CHECKED_LATER]


def decode(body: bytes, schema: type[AnySchema], on_unknown: OnUnknown = None) -> AnySchema:
    return convert(decode_object(body), schema, on_unknown)


def convert(value: Json, schema: type[AnySchema], on_unknown: OnUnknown = None) -> AnySchema:
    if on_unknown is not None:
        known = _fields_of(schema).converters
        on_unknown(name for name, item in value.items() if item is not None and name not in known)
        value = {name: item for name, item in value.items() if name in known}
    request: AnySchema = _convert_object(schema, "", value)
    return request


def decode_object(body: bytes) -> Json:
    body = body.removeprefix(codecs.BOM_UTF8)
    check_structure(body)
    try:
        return msgspec.json.decode(body, type=Json)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _why_undecodable(body, error) from None


@cache
def container_fields(schema: type[Schema]) -> frozenset[str]:
    """The fields that can only be lists or objects."""
    return frozenset(
        field.encode_name
        for field in msgspec.structs.fields(schema)
        if {_decoded_type(member) for member in _members(field.type)} <= {list, dict}
    )


def converter_for(annotation: Any) -> Converter:
    if get_origin(annotation) is Annotated:
        inner, *notes = get_args(annotation)
        converter = converter_for(inner)
        for note in notes:
            converter = partial(note.extra["rule"], converter)
        return converter
    members = _members(annotation)
    if Any in members:
        return lambda path, value: value
    schemas = [member for member in members if _is_schema(member)]
    expected = _describe(annotation)
    by_type = {_decoded_type(member): _member_converter(member, schemas, expected) for member in members}

    def convert_by_type(path: str, value: Any) -> Any:
        if (converter := by_type.get(type(value))) is not None:
            return converter(path, value)
        if int in by_type and isinstance(value, float) and value.is_integer():
            return int(value)
        if float in by_type and type(value) is int:
            return value
        raise invalid(path, expected, value)

    return convert_by_type


def _members(annotation: Any) -> list[Any]:
    """The alternatives of a union other than None, or the type itself."""
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    is_union = get_origin(annotation) in (Union, UnionType)
    return [each for each in get_args(annotation) if each is not NoneType] if is_union else [annotation]


def _is_schema(member: Any) -> bool:
    return get_origin(member) is None and isinstance(member, type) and issubclass(member, Schema)


def _decoded_type(member: Any) -> Any:
    if get_origin(member) is Literal:
        return str
    return dict if _is_schema(member) else get_origin(member) or member


def _describe(annotation: Any) -> str:
    words: list[str] = []
    for member in _members(annotation):
        if get_origin(member) is Literal:
            words += map(repr, get_args(member))
        else:
            words.append(_TYPE_NAMES.get(_decoded_type(member), "a JSON value"))
    return " or ".join(dict.fromkeys(words))


def _member_converter(member: Any, schemas: list[type[Schema]], expected: str) -> Converter:
    """For a value that is already known to have the member's JSON type."""
    origin, arguments = get_origin(member), get_args(member)
    if member in schemas:
        if member.__struct_config__.tag is None:
            return partial(_convert_object, member)
        by_tag = {schema.__struct_config__.tag: schema for schema in schemas}
        return partial(_convert_tagged, member.__struct_config__.tag_field, by_tag)
    if origin is Literal:
        return partial(_convert_literal, member, expected)
    if origin is list and any(map(_is_schema, _members(arguments[0]))):
        item = converter_for(arguments[0])
        return lambda path, values: [item(f"{path}[{index}]", value) for index, value in enumerate(values)]
    if origin is None or arguments[-1] is Any:
        return lambda path, value: value
    return partial(_convert_plain, member)


def _convert_literal(literal: Any, expected: str, path: str, value: str) -> str:
    if value not in get_args(literal):
        raise invalid(path, expected, value)
    return value


def _convert_plain(annotation: Any, path: str, value: Any) -> Any:
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        raise _invalid_field(path, error) from None


def _convert_tagged(tag_field: str, by_tag: dict[Any, type[Schema]], path: str, value: Json) -> Any:
    if (tag := value.get(tag_field)) is None:
        schema = next((each for each in by_tag.values() if each.is_implied_by(value)), None)
    else:
        schema = by_tag.get(tag) if isinstance(tag, str) else None
    if schema is None:
        raise invalid(f"{path}.{tag_field}", " or ".join(map(repr, by_tag)), tag)
    return _convert_object(schema, path, value)


class _Fields(NamedTuple):
    converters: dict[str, tuple[str, Converter]]
    """By a field's name in JSON: its attribute, and its converter."""
    required: dict[str, str]
    """Likewise: the words for its type."""
    tag_field: str | None
    by_stem: dict[str, str] | None
    """For an `Extensible` schema, the names of the fields whose other spellings are refused."""


@cache
def _fields_of(schema: type[Schema]) -> _Fields:
    fields = msgspec.structs.fields(schema)
    return _Fields(
        {field.encode_name: (field.name, converter_for(field.type)) for field in fields},
        {field.encode_name: _describe(field.type) for field in fields if field.required},
        schema.__struct_config__.tag_field,
        {_stem(name): name for name in schema.__struct_encode_fields__ if len(name) > _SHORT_NAME}
        if issubclass(schema, Extensible)
        else None,
    )


def _stem(name: str) -> str:
    return name.lower().replace("_", "").removesuffix("s")


def _convert_object(schema: type[Schema], path: str, value: Json) -> Any:
    converters, required, tag_field, by_stem = _fields_of(schema)
    prefix = f"{path}." if path else ""
    attributes, unknown = {}, None
    for name, item in value.items():
        if item is None or name == tag_field:
            continue
        if name in converters:
            attribute, converter = converters[name]
            attributes[attribute] = converter(prefix + name, item)
        elif unknown is None and (by_stem is None or _replaces_a_field(name, by_stem, value)):
            unknown = name[:100]
    for name, expected in required.items():
        if value.get(name) is None:
            raise InvalidRequestError(f"'{prefix}{name}' is required. It must be {expected}.", prefix + name)
    if unknown is not None:
        nearest = difflib.get_close_matches(unknown, converters, n=1, cutoff=0.75)
        hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
        raise InvalidRequestError(f"Unknown field '{prefix}{unknown}'.{hint}", prefix + unknown)
    return schema(**attributes)


def _replaces_a_field(name: str, by_stem: dict[str, str], value: Json) -> bool:
    meant = by_stem.get(_stem(name))
    return meant is not None and bool(value[name]) and value.get(meant) is None


def _invalid_field(path: str, error: Exception) -> InvalidRequestError:
    problem = str(error).replace("`$", f"`{path}")[:300]
    return InvalidRequestError(f"Invalid '{path}': {problem}.", path)


def check_structure(body: bytes) -> None:
    """Done on the bytes, because building millions of tiny lists would hold the GIL for seconds."""
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING and body.count(b",") < MAX_VALUES:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    # Dropping a pair of quotes never moves a mark into or out of a string.
    runs = marks.replace(b'""', b"").split(b'"', 4 * MAX_CONTAINERS)
    structure = b"".join(runs[::2])
    brackets = structure.replace(b",", b"")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise InvalidRequestError(f"The request body has over {MAX_CONTAINERS} arrays and objects.")
    if len(structure) - len(brackets) >= MAX_VALUES:
        raise InvalidRequestError(f"The request body has over {MAX_VALUES} values.")
    if max(accumulate(1 if mark in b"[{" else -1 for mark in brackets), default=0) > MAX_NESTING:
        raise InvalidRequestError(f"The request body is nested over {MAX_NESTING} levels deep.")


def _why_undecodable(body: bytes, error: Exception) -> InvalidRequestError:
    """Decodes the body again a field at a time, to name one that has bad UTF-8 or a number out of range."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except msgspec.ValidationError:
        return InvalidRequestError("The request body must be a JSON object.")
    except (msgspec.DecodeError, UnicodeError) as syntax_error:
        return _malformed(body, syntax_error)
    for name, raw in fields.items():
        try:
            msgspec.json.decode(raw)
        except (msgspec.DecodeError, UnicodeError) as field_error:
            return _invalid_field(name[:100], field_error)
    return _malformed(body, error)


def _malformed(body: bytes, error: Exception) -> InvalidRequestError:
    """Explains two things that clients' own encoders write: NaN, and an emoji cut in half."""
    if where := re.search(r"\(byte (\d+)\)", str(error)):
        at = int(where[1])
        field = _FIELD_AT_END.search(body[max(0, at - 200) : at])
        if field and body.startswith((b"NaN", b"Infinity"), at):
            name = field[1].decode()
            return InvalidRequestError(f"'{name}' must be a finite number.", name)
    if half := _LONE_SURROGATE.search(body):
        return InvalidRequestError(f"The request body has a lone surrogate at byte {half.start()}.")
    return InvalidRequestError(f"The request body is not valid JSON in UTF-8: {error}.")
