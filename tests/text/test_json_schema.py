"""Schemas as generators write them, checked through llguidance's masks against `jsonschema`.

zod_schemas.json has our own zod types, each as the property `v` of an object and with values that fit it.
zod 4.6's `toJSONSchema`, zod 3.24 with zod-to-json-schema 3.25, and openai 6.49's `zodResponseFormat` wrote
the schemas.
"""

import copy
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import numpy as np
import pydantic
import pytest
import regex
from pydantic import BaseModel, Field

from tailrace.engine.grammars import Grammars, Vocabulary
from tailrace.errors import InvalidRequestError
from tailrace.text.grammar import JSON_LAYOUT, lark_of
from tailrace.text.json_schema import enforceable
from tailrace.types import GuidedDecodingParams

END = 256
GRAMMARS = Grammars(Vocabulary([bytes([byte]) for byte in range(END)] + [b"<end>"], [END], [END]))
# A walk favours the tokens that close a value, so that it ends.
WEIGHTS = np.array([12 if chr(byte) in '"]},@' else 1 if byte < 128 else 0.02 for byte in range(END)] + [50])
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"


class Tree(BaseModel):
    children: list["Tree"] = Field(description="Its subtrees")


class Point(NamedTuple):
    x: int
    y: int = 0


class Keywords(BaseModel, extra="forbid"):
    pattern: str = "(?!x)"
    uniqueItems: bool
    properties: dict[str, int] = {"not": 1}
    ref: int = Field(alias="$ref")


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
ID = "123e4567-e89b-42d3-a456-426614174000"
PYDANTIC = {
    "int64": (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], [0, -7, 2**62]),
    "uint64": (Annotated[int, Field(ge=0, lt=2**64)], [0, 2**62]),
    "step": (Annotated[int, Field(gt=0, multiple_of=5)], [5, 100]),
    "decimal": (decimal.Decimal, [1.5, "-1.50"]),
    "money": (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], [1.5]),
    "datetime": (datetime.datetime, ["2024-01-02T03:04:05Z"]),
    "timedelta": (datetime.timedelta, ["P3D"]),
    "uuid4": (pydantic.UUID4, [ID]),
    "path": (pathlib.Path, ["/a/b"]),
    "bytes": (bytes, ["a b"]),
    "base64": (pydantic.Base64Str, ["aGk="]),
    "secret": (pydantic.SecretStr, ["a"]),
    "url": (pydantic.HttpUrl, ["https://example.org/"]),
    "network": (ipaddress.IPv4Network, ["10.0.0.0/8"]),
    "json": (pydantic.Json[list[int]], ["[1]"]),
    "any": (dict[str, Any], [{"a": [None]}]),
    "enum_keys": (dict[Colour, int], [{}, {"red": 1, "blue": 2}]),
    "literal_keys": (dict[Literal["a", "b"], int], [{"b": 1}]),
    "uuid_keys": (dict[uuid.UUID, int], [{ID: 1}]),
    "short_keys": (dict[Annotated[str, Field(max_length=2)], int], [{"ab": 1}]),
    "pattern_keys": (dict[Annotated[str, Field(pattern="^x")], int], [{"xy": 1}]),
    "bounded_keys": (dict[Annotated[str, Field(pattern="^[a-z]+$", max_length=2)], int], [{"ab": 1}]),
    "enum_set": (set[Colour] | None, [None, [], ["blue", "red"]]),
    "string_set": (set[str], []),
    "tuple": (tuple[int, str], [[1, "a"]]),
    "named_tuple": (Point, [[1], [1, 2]]),
    "tagged": (Pet, [{"kind": "cat", "lives": 1}, {"kind": "puppy"}]),
    "tagged_list": (list[Pet | None], [[None, {"kind": "dog"}]]),
    "recursive": (Tree, [{"children": [{"children": []}]}]),
    "keywords": (Keywords, [{"pattern": "a", "uniqueItems": True, "properties": {}, "$ref": 1}]),
}
CORPUS = {
    name: (each["schema"], each["values"])
    for name, each in json.loads(pathlib.Path(__file__).with_name("zod_schemas.json").read_text()).items()
} | {
    f"pydantic {name}": (pydantic.create_model("Model", v=(kind, ...)).model_json_schema(), values)
    for name, (kind, values) in PYDANTIC.items()
}
REFUSED = {"zod3 set_of_strings", "pydantic string_set"}
# Chance does not spell out a suffix, and the two regex engines have different Unicode versions' emoji.
NOT_WALKED = {"zod3 affixes", "zod4 affixes", "zod3 emoji", "zod4 emoji"}

AB = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "additionalProperties": False}
# Each has a schema, values that its grammar accepts, and values that it does not.
FORMS = {
    "old email": ({**STRING, "pattern": r"^(?!\.)(?!.*\.\.)[a-c.]*@x$"}, ["a.b@x"], [".a@x", "a..b@x"]),
    "reserved": ({**STRING, "pattern": "^(?!ab$|c)[a-c]{1,3}$"}, ["a", "abc", "bc"], ["ab", "ca"]),
    "decimal": (
        {**STRING, "pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"},
        ["-1.50"],
        ["-", ""],
    ),
    "dashes": ({**STRING, "pattern": "^(?!-)(?!.*-$)[a-]+$"}, ["a-a"], ["-a", "a-"]),
    "classes": ({**STRING, "pattern": r"^[a&&b][+--][\]]{$"}, ["&,]{"], ["c,]{"]),
    "not a value": (
        {"not": {"enum": ["a.", "", 2, True]}},
        ["a", "ab", "a.c", 3, False],
        ["a.", "", 2, True],
    ),
    "not null": ({"not": {"type": "null"}}, [1, "a"], [None]),
    "one required": (
        {**AB, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"b": 1}],
        [{"a": 1, "b": 1}],
    ),
    "ranges": ({**INTEGER, "oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [3, 5]),
    "one and true": ({"oneOf": [{"const": 1}, {"const": True}, {"enum": [1, 2]}]}, [True, 2], [1]),
    "if": (
        {**AB, "if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
        [{"a": 2}, {"a": 1, "b": 1}],
        [{"a": 1}, {}],
    ),
    "dependent": ({**AB, "dependentRequired": {"a": ["b"]}}, [{}, {"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    "unevaluated": (
        {"type": "object", "allOf": [{"properties": {"a": INTEGER}}], "unevaluatedProperties": False},
        [{"a": 1}],
        [{"b": 1}],
    ),
    "names": ({**AB, "propertyNames": {"pattern": "^a"}}, [{"a": 1}], [{"b": 1}, {"ax": 1}]),
    "union of names": (
        {"propertyNames": {"anyOf": [{"const": "a"}, {"const": "b"}]}},
        [{"b": 1}],
        [{"c": 1}],
    ),
    "no names": ({"type": "object", "propertyNames": False}, [{}], [{"a": 1}]),
    "some property": ({**AB, "minProperties": 1, "maxProperties": 2}, [{"b": 1}, {"a": 1, "b": 1}], [{}]),
    "contains": (
        {"type": "array", "items": INTEGER, "contains": {"const": 1}},
        [[1, 2]],
        [[], [2], [1, "a"]],
    ),
    "not unique": ({"type": "array", "uniqueItems": False, "maxItems": 2.0}, [[1, 1]], [[1, 1, 1]]),
    "eight unique": ({"items": {"enum": list(range(8))}, "uniqueItems": True}, [[0, 3, 7], "a"], [[3, 3]]),
    "long": ({**STRING, "maxLength": 2**53 - 1}, ["a"], [1]),
    "inexact bound": ({**INTEGER, "minimum": 0, "maximum": 2**54 - 1}, [2**54 - 2], [2**54]),
    "data": ({"const": {"not": {}, "$ref": "x"}, "default": {"$id": 1}}, [{"not": {}, "$ref": "x"}], [{}]),
    "anchor": ({"$id": "urn:a", "$ref": "#n", "$defs": {"x": {"$anchor": "n", **INTEGER}}}, [1], ["a"]),
    "escaped pointer": ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": INTEGER}}, [1], ["a"]),
    "nested id": (
        {
            "$id": "https://example.org/a",
            "$ref": "b",
            "$defs": {"n": STRING, "b": {"$id": "b", "$ref": "#/$defs/n", "$defs": {"n": INTEGER}}},
        },
        [1],
        ["a"],
    ),
    "typed recursion": ({"type": "array", "items": {"$ref": "#", "type": "array"}}, [[[], [[]]]], [[1]]),
    "never": (
        {**AB, "properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"not": {}}}},
        [{}],
        [{"a": 1}],
    ),
    "unused": ({**INTEGER, "$defs": {"x": {"uniqueItems": True}}}, [1], ["a"]),
}


def matcher_of(schema, strict=True):
    if strict:
        return GRAMMARS.compile(lark_of(GuidedDecodingParams(json=schema))).start
    rewritten = enforceable(schema, strict=False) | {"x-guidance": JSON_LAYOUT}
    return GRAMMARS.compile(f"start: %json {json.dumps(rewritten)}").start


def accepts(start, value):
    matcher = start.deep_copy()
    return (
        matcher.consume_tokens(list(json.dumps(value, ensure_ascii=False).encode()))
        and matcher.is_accepting()
    )


def walks(start, count):
    """Yields the values of `count` random outputs that end within 400 bytes."""
    generator = random.Random(0)
    for _ in range(count * 10):
        matcher, output = start.deep_copy(), bytearray()
        while len(output) < 400 and count:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            totals = np.cumsum(mask[: END + 1] * WEIGHTS)
            assert totals[-1], (output, matcher.get_error())
            token = int(np.searchsorted(totals, generator.random() * totals[-1], "right"))
            if token == END:
                count -= 1
                yield json.loads(output)
                break
            matcher.consume_token(token)
            output.append(token)
    assert not count


def validator_of(schema):
    def pattern(validator, expected, instance, schema):
        # Python's `re` has no Unicode properties.
        if isinstance(instance, str) and not regex.search(expected, instance):
            yield jsonschema.ValidationError(f"{instance!r} does not match {expected!r}")

    base = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return jsonschema.validators.extend(base, {"pattern": pattern})(schema)


def from_openapi(schema):
    """`jsonschema` does not know `nullable`, and needs to be told the draft."""

    def converted(node):
        return node | {"type": [node["type"], "null"]} if node.get("nullable") else node

    draft = {"$schema": "http://json-schema.org/draft-04/schema#"}
    return json.loads(json.dumps(schema), object_hook=converted) | draft


@pytest.mark.parametrize("name", CORPUS)
def test_a_generated_schema_allows_its_values_and_only_valid_ones(name):
    schema, values = CORPUS[name]
    before = copy.deepcopy(schema)
    validator = validator_of(from_openapi(schema) if "openapi" in name else schema)
    lenient = matcher_of(schema, strict=False)
    assert not accepts(lenient, {})
    if name in REFUSED:
        with pytest.raises(InvalidRequestError, match="'uniqueItems' at #/properties/v cannot be enforced"):
            matcher_of(schema)
        return
    start = matcher_of(schema)
    for value in values:
        validator.validate({"v": value})
        assert accepts(start, {"v": value}), value
        assert accepts(lenient, {"v": value}), value
    for value in walks(start, 0 if name in NOT_WALKED else 8):
        validator.validate(value)
    assert schema == before


@pytest.mark.parametrize("name", FORMS)
def test_a_keyword_that_llguidance_lacks_is_enforced_in_another_form(name):
    schema, good, bad = FORMS[name]
    start, lenient, validator = matcher_of(schema), matcher_of(schema, strict=False), validator_of(schema)
    assert [value for value in good if not (accepts(start, value) and accepts(lenient, value))] == []
    assert [value for value in bad if accepts(start, value) or validator.is_valid(value)] == []
    for value in [*good, *walks(start, 12)]:
        validator.validate(value)


@pytest.mark.parametrize(
    ("keyword", "schema", "value"),
    [
        ("pattern", {"pattern": r"(a)\1"}, "aa"),
        ("pattern", {"pattern": r"a(?!b)"}, "a"),
        ("not", {"not": {"pattern": "a"}}, "b"),
        ("oneOf", {"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}, "a"),
        ("multipleOf", {"multipleOf": 1 / 3}, 1),
        ("minimum", {"minimum": 1e30}, 10**31),
        ("const", {"const": 2**53 + 1}, 2**53 + 1),
        (
            "patternProperties",
            {"patternProperties": {"a": {}, "b": {}}, "additionalProperties": False},
            {"a": 1},
        ),
        ("maxProperties", {"properties": {"a": {}, "b": {}}, "maxProperties": 1}, {"a": 1}),
        ("$ref", {"$ref": "#/$defs/missing"}, 1),
        ("$ref", {"$ref": "#/properties/a~1b"}, 1),
        ("type", {"type": "str"}, "a"),
        ("required", {"required": True}, "a"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_or_else_dropped_alone(keyword, schema, value):
    whole = {"type": "object", "properties": {"a/b": schema, "n": {**INTEGER, "minimum": 1}}}
    with pytest.raises(InvalidRequestError, match=regex.escape(f"'{keyword}' at #/properties/a~1b cannot")):
        matcher_of(whole)
    for start in matcher_of(whole, strict=False), matcher_of(whole | {"x-guidance": {"lenient": True}}):
        assert accepts(start, {"a/b": value, "n": 1})
        assert not accepts(start, {"a/b": value, "n": 0})


def test_a_lenient_schema_that_nothing_fits_keeps_its_structure():
    schema = {
        "type": "object",
        "properties": {"a": {**INTEGER, "minimum": 2, "maximum": 1}},
        "required": ["a"],
    }
    start = matcher_of(schema, strict=False)
    assert accepts(start, {"a": 1})
    assert not accepts(start, {"a": "b"})


def test_depth_and_work_are_bounded():
    deep = INTEGER
    for _ in range(5_000):
        deep = {"type": "array", "items": deep}
    chain = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(800)}
    chain["800"] = {}
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(20)} | {"20": {}}
    for schema, message in (
        (deep, "over 50 levels deep"),
        ({"$ref": "#/$defs/0", "$defs": chain}, "definitions"),
        ({"$ref": "#/$defs/0", "$defs": doubling}, "too large"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            enforceable(schema, strict=True)
        assert accepts(matcher_of(schema, strict=False), [[]])


@pytest.mark.parametrize("folder", ["$defs", "definitions"])
def test_a_schema_inside_a_lark_grammar_has_the_same_limit_on_references(folder):
    def grammar(length):
        chain = {str(n): {"items": {"$ref": f"#/{folder}/{n + 1}"}} for n in range(length)}
        schema = {"$ref": f"#/{folder}/0", folder: chain | {str(length): {}}}
        return GuidedDecodingParams(grammar=f"// %json {{\nstart: %json {json.dumps(schema)}")

    assert accepts(GRAMMARS.compile(lark_of(grammar(100))).start, [[1]])
    with pytest.raises(InvalidRequestError, match="nest over 1500 levels"):
        lark_of(grammar(4_000))


def test_patterns_past_the_limit_are_refused_or_else_dropped():
    schema = {"prefixItems": [{"pattern": f"^{n}$"} for n in range(501)]}
    with pytest.raises(InvalidRequestError, match=r"prefixItems/500 .* over 500 different patterns"):
        enforceable(schema, strict=True)
    assert enforceable(schema, strict=False)["prefixItems"][499:] == [{"pattern": "^499$"}, True]


def test_a_large_tagged_union_is_enforced():
    branches = [{**AB, "properties": {"a": {"const": f"k{n}"}}, "required": ["a"]} for n in range(300)]
    start = matcher_of({"oneOf": branches})
    assert accepts(start, {"a": "k299"})
    assert not accepts(start, {"a": "k300"})


def test_a_structural_tag_has_its_schema_rewritten():
    structure = {
        "begin": "<a>",
        "schema": {"type": "object", "propertyNames": {"enum": ["k"]}},
        "end": "</a>",
    }
    tag = {"structures": [structure], "triggers": ["<a"]}
    start = GRAMMARS.compile(lark_of(GuidedDecodingParams(structural_tag=tag))).start
    assert start.deep_copy().consume_tokens(list(b'so <a>{"k": 1}</a>'))
    assert not start.deep_copy().consume_tokens(list(b'so <a>{"x": 1}</a>'))
