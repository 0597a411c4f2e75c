"""Reasons about a JSON schema as it was written: its references, overlaps and complements."""

from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from tailrace.errors import InvalidRequestError
from tailrace.text.schema_patterns import other_than

Schema = dict[str, Any] | bool

MAX_DEPTH = 50
MAX_STEPS = 500_000

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# Each bound has the type that it applies to, the opposite bound, and the distance between the two.
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}
_NUMBER = (int, float)
_SCHEMA = (dict, bool)
# The keywords that can forbid a value, with the Python types of their own values. Others are annotations.
KEYWORDS: dict[str, tuple[type, ...]] = {
    "const": (object,),
    "type": (str, list),
    "items": (*_SCHEMA, list),
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef", "pattern", "format", "contentEncoding"), (str,)),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems", "required"), (list,)),
    **dict.fromkeys(("not", "if", "then", "else", "contains", "propertyNames"), _SCHEMA),
    **dict.fromkeys(("additionalItems", "additionalProperties"), _SCHEMA),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), _SCHEMA),
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), (dict,)),
    **dict.fromkeys((*_OPPOSITES, "multipleOf", "minContains", "maxContains"), _NUMBER),
    **dict.fromkeys(("minProperties", "maxProperties"), _NUMBER),
    **dict.fromkeys(("uniqueItems", "nullable"), (bool,)),
}
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")


class UnenforceableError(Exception):
    """A keyword cannot be enforced. The message says why, and the rewriter adds where."""


class SchemaError(InvalidRequestError):
    """A schema is refused. Unless the caller says otherwise, it is a tool's."""

    def __init__(self, message: str, param: str = "tools") -> None:
        super().__init__(message, param)


class Document:
    """A root schema. It resolves references, and counts the work done on it so that time is bounded."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise SchemaError("the schema is too large or too intricate")

    def weigh(self, value: Any, copies: int = 1) -> None:
        """Counts a value that goes into the result, which bounds the result's length."""
        self.spend(copies * len(repr(value)) // 20)

    def target(self, node: dict[str, Any]) -> Schema:
        """Returns what the node's `$ref` points to. Nothing is ever fetched."""
        self.spend(20)
        bases, named = self._identifiers
        self.weigh(uri := _joined(bases.get(id(node), ""), node["$ref"]))
        address, fragment = urldefrag(uri)
        is_pointer = fragment[:1] in ("", "/")
        found = named.get(address if is_pointer else f"{address}#{fragment}")
        for step in unquote(fragment).split("/")[1:] if is_pointer else ():
            if isinstance(found, list):
                found = found[int(step)] if step.isdecimal() and int(step) < len(found) else None
            else:
                found = found.get(step.replace("~1", "/").replace("~0", "~")) if type(found) is dict else None
        if not isinstance(found, dict | bool):
            raise UnenforceableError(f"{node['$ref']!r:.100} is not in this schema")
        return found

    @cached_property
    def _identifiers(self) -> tuple[dict[int, str], dict[str, Any]]:
        """The base URI of each node by its `id()`, and the nodes that have a URI or an anchor."""
        bases: dict[int, str] = {}
        named: dict[str, Any] = {"": self.root}
        stack: list[tuple[Any, str]] = [(self.root, "")]
        while stack:
            node, base = stack.pop()
            self.spend(1)
            if isinstance(node, list):
                stack += [(each, base) for each in node if isinstance(each, dict)]
            elif isinstance(node, dict):
                if isinstance(name := node.get("$id"), str):
                    self.spend(len(base + name) // 20)
                    named.setdefault(address := _joined(base, name).removesuffix("#"), node)
                    base = urldefrag(address).url
                if isinstance(anchor := node.get("$anchor"), str):
                    named[f"{base}#{anchor}"] = node
                bases[id(node)] = base
                for key, value in node.items():
                    if isinstance(value, dict | list) and key not in _DATA:
                        is_map = key in _BY_NAME and isinstance(value, dict)
                        stack.append((list(node[key].values()) if is_map else value, base))
        return bases, named

    def conjuncts(self, schema: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
        """Yields the schema and all that it includes through `$ref` and `allOf`."""
        self.spend(1)
        if depth > MAX_DEPTH:
            raise UnenforceableError(f"it refers to itself, or through over {MAX_DEPTH} references")
        if isinstance(schema, dict) and schema.get("nullable") is True:
            yield schema
        elif schema is False or (isinstance(schema, dict) and schema.get("not") in ({}, True)):
            yield {"enum": []}
        elif isinstance(schema, dict):
            yield schema
            if isinstance(schema.get("$ref"), str):
                yield from self.conjuncts(self.target(schema), depth + 1)
            for each in _typed(schema, "allOf", list):
                yield from self.conjuncts(each, depth + 1)

    def negation(self, schema: Any, depth: int = 0) -> Schema:
        """Returns a schema whose values all fail `schema`. It may leave out some that do."""
        if isinstance(schema, bool):
            return not schema
        if not isinstance(schema, dict) or depth > MAX_DEPTH // 5 or schema.get("nullable"):
            raise UnenforceableError("it is malformed, nullable or too deep to negate")
        self.spend(5 + len(schema))
        options: list[Schema] = []
        for key, value in schema.items():
            try:
                if key in KEYWORDS:
                    options += self._violations(schema, key, value, depth + 1)
            except UnenforceableError:
                # An object that lacks a required property fails, whatever else the schema says of it.
                if not (schema.get("required") and key in ("properties", "additionalProperties")):
                    raise
        return {"anyOf": options} if options else False

    def _violations(self, schema: dict[str, Any], key: str, value: Any, depth: int) -> list[Schema]:
        if not issubclass(type(value), KEYWORDS[key]):
            raise UnenforceableError(f"its '{key}' is malformed")
        self.weigh(value, 4)
        match key:
            case "type":
                return _all_but(types_of(schema))
            case "const" | "enum":
                return _other_values([value] if key == "const" else value)
            case "required" if all(isinstance(name, str) for name in value):
                return [{"type": "object", "properties": {name: False}} for name in value]
            case "properties":
                return [
                    {"type": "object", "properties": {name: self.negation(each, depth)}, "required": [name]}
                    for name, each in value.items()
                ]
            case "$ref":
                return [self.negation(self.target(schema), depth)]
            case "not":
                return [value]
            case "allOf":
                return [self.negation(each, depth) for each in value]
            case "anyOf":
                return [{"allOf": [self.negation(each, depth) for each in value]}]
            case _ if key in _OPPOSITES and not isinstance(value, bool):
                kind, opposite, step = _OPPOSITES[key]
                return [] if step and value + step < 0 else [{"type": kind, opposite: value + step}]
        raise UnenforceableError(f"it needs the opposite of '{key}'")


class Outline:
    """What all values of some schemas have in common. It may say too little, but never too much."""

    def __init__(self, document: Document, *schemas: Any) -> None:
        self._document = document
        parts = [part for schema in schemas for part in document.conjuncts(schema)]
        self._parts = [part for part in parts if part.get("nullable") is not True]
        self._properties: dict[str, Outline] = {}
        self.types = set(TYPES)
        self.values: dict[Hashable, Any] | None = None
        self.required: dict[str, None] = {}
        for part in self._parts:
            document.weigh([part.get("required"), part.get("type")])
            self.types &= types_of(part)
            self.required |= {name: None for name in _typed(part, "required", list) if isinstance(name, str)}
            listed = [part["const"]] if "const" in part else part.get("enum")
            if isinstance(listed, list):
                document.weigh(listed, 4)
                values = {_identity(value): value for value in listed}
                self.values = {k: v for k, v in values.items() if self.values is None or k in self.values}
        if self.values is not None:
            self.types &= {kind for value in self.values.values() for kind in _types_of_value(value)}

    def excludes(self, other: "Outline", depth: int = 0) -> bool:
        """Whether it is certain that no value fits both."""
        self._document.spend(1)
        common = self.types & other.types
        if not common or (self.values and other.values and self.values.keys().isdisjoint(other.values)):
            return True
        if depth > 4:
            return False
        if common == {"object"} and any(
            self._property(name).excludes(other._property(name), depth + 1)
            for name in self.required | other.required
        ):
            return True
        return any(
            one._branches and all(branch.excludes(two, depth + 1) for branch in one._branches)
            for one, two in ((self, other), (other, self))
        )

    @cached_property
    def _branches(self) -> list["Outline"]:
        unions = (_typed(part, key, list) for part in self._parts for key in ("anyOf", "oneOf"))
        return [Outline(self._document, branch) for branch in next(filter(None, unions), [])]

    def _property(self, name: str) -> "Outline":
        if name not in self._properties:
            self._document.spend(5)
            schemas = [
                _typed(part, "properties", dict).get(
                    name, True if "patternProperties" in part else part.get("additionalProperties")
                )
                for part in self._parts
            ]
            self._properties[name] = Outline(self._document, *schemas)
        return self._properties[name]


def types_of(schema: dict[str, Any]) -> set[str]:
    """Returns the types that `type` allows. Where it has "number", it has "integer" too."""
    given = schema.get("type")
    names = given if isinstance(given, list) else [given]
    if not all(name in TYPES for name in names):
        return set(TYPES)
    return {*map(str, names), *["integer"] * ("number" in names)}


def _joined(base: str, reference: str) -> str:
    # `urljoin` forgets a base whose scheme it does not know, such as `urn:`.
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _typed(schema: dict[str, Any], key: str, kind: type) -> Any:
    return value if isinstance(value := schema.get(key), kind) else kind()


def _identity(value: Any) -> Hashable:
    """Equal for equal JSON values. In Python, but not in JSON, `True` equals 1."""
    if isinstance(value, dict):
        return frozenset((name, _identity(each)) for name, each in value.items())
    if isinstance(value, list):
        return ("array", *map(_identity, value))
    return isinstance(value, bool), value


def _types_of_value(value: Any) -> tuple[str, ...]:
    names = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return (names[type(value)],) if type(value) in names else ("integer", "number")


def _all_but(types: set[str]) -> list[Schema]:
    # No keyword asks for a fraction, so excluding the integers excludes all numbers.
    others = [name for name in TYPES if name not in types and not (name == "number" and "integer" in types)]
    return [{"type": others}] if others else []


def _other_values(values: list[Any]) -> list[Schema]:
    types = {kind for value in values for kind in _types_of_value(value)}
    regexes = [other_than(value) for value in values if isinstance(value, str)]
    if types & {"array", "object"} or None in regexes:
        raise UnenforceableError("it excludes an array, an object or a long string")
    options = _all_but(types)
    if regexes:
        options.append({"type": "string", "allOf": [{"pattern": regex} for regex in regexes]})
    if "boolean" in types:
        options += [{"const": flag} for flag in (False, True) if not any(flag is value for value in values)]
    if numbers := sorted({value for value in values if type(value) in _NUMBER}):
        for low, high in zip([None, *numbers], [*numbers, None], strict=True):
            options.append({"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high})
    return options
