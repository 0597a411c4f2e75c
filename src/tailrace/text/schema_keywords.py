"""Rewrites the keywords of one schema object into those that llguidance has.

A keyword that llguidance lacks becomes an equivalent or narrower schema, which joins an `allOf`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tailrace.text.schema_logic import (
    KEYWORDS,
    TYPES,
    Outline,
    Schema,
    SchemaError,
    UnenforceableError,
    types_of,
)
from tailrace.text.schema_patterns import regexes_of, with_lengths

if TYPE_CHECKING:
    from tailrace.text.json_schema import Rewriter

# `uniqueItems` is enforced by listing the arrays that are allowed.
MAX_UNIQUE_ARRAYS = 400
# llguidance reads a bound as a double and then as an int64.
LARGEST_BOUND = 9 * 10**18
_LARGEST_COUNT = 2**31 - 1

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf")
_CONDITIONAL = ("anyOf", "oneOf", "if", "dependentSchemas", "dependencies")

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_HEX = "[0-9a-fA-F]"
_UUID = f"^{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-%s{_HEX}{{3}}-{_HEX}{{12}}$"
# These are for formats and encodings that llguidance lacks, and for the names of properties.
_FORMAT_PATTERNS = {
    "uuid": _UUID % (_HEX, _HEX),
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
    "date": r"^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])$",
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
}


class Node:
    """Rewrites one schema object into `_own` keywords and further `_parts`, all of which must hold."""

    def __init__(self, rewriter: "Rewriter", schema: dict[str, Any], path: str, depth: int) -> None:
        self._rewriter, self._document = rewriter, rewriter.document
        self._schema, self._path, self._depth = schema, path, depth
        self._own: dict[str, Any] = {}
        self._parts: list[Schema] = []
        self._given: dict[str, Any] = {}
        for key, value in schema.items():
            is_unset = (value is None and key != "const") or (key == "required" and value is False)
            if key in rewriter.keywords and not is_unset:
                with self._keyword(key):
                    self._given[key] = _checked(key, value)

    def result(self) -> Schema:
        given, own = self._given, self._own
        own |= {key: given[key] for key in ("type", "required", *_COUNTS) if key in given}
        self._document.weigh([own, list(given.get("properties", ()))])
        for key, step in _STEPS.items():
            if key in given:
                with self._keyword(key):
                    step(self, key)
        if any(part is False for part in self._parts):
            return {"type": "null"} if given.get("nullable") else False
        parts = [part for part in self._parts if part is not True]
        result: Schema = own | {"allOf": parts} if parts else own or True
        if len(parts) == 1 and not own:
            result = parts[0]
        elif parts and next((key for key in given if key in (*_IN_PLACE, "properties")), "") in _IN_PLACE:
            result = {"allOf": parts} | own  # Properties are written in the order of their first mention.
        return {"anyOf": [result, {"type": "null"}]} if given.get("nullable") else result

    @contextmanager
    def _keyword(self, key: str) -> Iterator[None]:
        try:
            yield
        except UnenforceableError as error:
            if self._rewriter.strict:
                raise SchemaError(f"'{key}' at {self._path:.200} cannot be enforced: {error}") from None

    def _child(self, schema: Any, *steps: object) -> Schema:
        path = "/".join([self._path, *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)])
        return self._rewriter.rewrite(schema, path[:200], self._depth + 1)

    def _applies_to(self, kind: str) -> bool:
        return kind in types_of(self._given)

    def _reference(self, key: str) -> None:
        if key != "$ref":
            raise UnenforceableError("dynamic references are not supported")
        target = self._document.target(self._schema)
        self._parts.append(self._rewriter.reference(target, self._given[key]))
        # llguidance cannot combine a recursive reference with a sibling, which often only repeats the type.
        if Outline(self._document, target).types <= types_of(self._own):
            self._own.pop("type", None)

    def _values(self, key: str) -> None:
        values = [self._given[key]] if key == "const" else self._given[key]
        self._document.weigh(values)
        if any(type(value) is int and (abs(value) >= 2**63 or float(value) != value) for value in values):
            raise UnenforceableError("it has an integer that a double cannot hold exactly")
        self._own[key] = self._given[key]

    def _all_of(self, key: str) -> None:
        self._parts += [self._child(each, key, number) for number, each in enumerate(self._given[key])]

    def _any_of(self, key: str, branches: list[Any] | None = None) -> None:
        branches = self._given[key] if branches is None else branches
        options = [self._child(each, key, number) for number, each in enumerate(branches)]
        options = [option for option in options if option is not False]
        self._parts.append({"anyOf": options} if len(options) > 1 else bool(options) and options[0])

    def _one_of(self, key: str) -> None:
        """Becomes an `anyOf` in which each branch excludes those that might overlap it."""
        branches, document = self._given[key], self._document
        # A tag with a default is not required by its branch, but the client needs it to choose the branch.
        match self._schema.get("discriminator"):
            case {"propertyName": str(tag)}:
                self._own["required"] = list(dict.fromkeys([*self._own.get("required", []), tag]))
        if not self._rewriter.strict:
            return self._any_of(key)
        shared = {name: self._own[name] for name in ("type", "required") if name in self._own}
        outlines = [Outline(document, shared, branch) for branch in branches]
        narrowed = [[branch] for branch in branches]
        values = [value for outline in outlines for value in outline.values or (None, None)]
        if len(set(values)) < len(values):  # Branches that list distinct values need no pairwise check.
            for one, two in itertools.combinations(range(len(branches)), 2):
                if not outlines[one].excludes(outlines[two]):
                    narrowed[one].append(document.negation(branches[two]))
                    narrowed[two].append(document.negation(branches[one]))
        return self._any_of(key, [{"allOf": each} if len(each) > 1 else each[0] for each in narrowed])

    def _not(self, key: str) -> None:
        self._parts.append(self._child(self._document.negation(self._given[key]), key))

    def _if(self, key: str) -> None:
        condition, then, otherwise = (self._given.get(name, True) for name in ("if", "then", "else"))
        if then is not True or otherwise is not True:
            opposite = self._document.negation(condition)
            self._any_of(key, [{"allOf": [condition, then]}, {"allOf": [opposite, otherwise]}])

    def _dependencies(self, key: str) -> None:
        for name, needs in self._given[key].items():
            present = {"required": [name, *needs]} if isinstance(needs, list) else needs
            self._any_of(key, [{"properties": {name: False}}, present])

    def _bound(self, key: str) -> None:
        value, side = self._given[key], key.removeprefix("exclusive").lower()
        if isinstance(value, bool) or not self._applies_to("integer"):
            return
        if self._given.get(f"exclusive{side.title()}") is True:  # This is draft 4's form.
            key = f"exclusive{side.title()}"
        outward = 1 if side == "maximum" else -1
        if abs(value) >= 2**53:
            if value * outward > LARGEST_BOUND:
                if not self._rewriter.strict:
                    return
                key, value = side, LARGEST_BOUND * outward
            elif abs(value) > LARGEST_BOUND:
                raise UnenforceableError("it allows only numbers of over 63 bits")
            elif key != side or float(value) != value:
                key, value = side, int(math.nextafter(value, -outward * math.inf))
        is_plain = value == 0 or 1e-9 < abs(value) < 2**53 or value * outward > 1
        if not (is_plain or self._rewriter.compiles({"type": "number", key: value})):
            raise UnenforceableError("it has too many digits")
        self._own[key] = (min if outward > 0 else max)(value, self._own.get(key, value))

    def _multiple_of(self, key: str) -> None:
        if not (self._given[key] > 0 and self._rewriter.compiles({"type": "number", key: self._given[key]})):
            raise UnenforceableError("it must be positive and have at most nine digits")
        self._own[key] = self._given[key]

    def _pattern(self, key: str) -> None:
        if self._applies_to("string"):
            self._own[key], *others = self._regexes(self._given[key])
            self._parts += [{key: regex} for regex in others]

    def _regexes(self, pattern: str) -> list[str]:
        self._document.spend(len(pattern) // 4)
        regexes = regexes_of(pattern)
        if not all(self._rewriter.compiles({"type": "string", "pattern": regex}) for regex in regexes):
            raise UnenforceableError("it is invalid, or has a look-around, word boundary or back-reference")
        return regexes

    def _format(self, key: str) -> None:
        name, pattern = self._given[key], self._own.get("pattern")
        if name in _FORMATS and key == "format":
            # A generator's pattern says what it means by the format, so the pattern wins a conflict.
            if pattern is None or self._rewriter.compiles({"type": "string", "pattern": pattern, key: name}):
                self._own[key] = name
        elif name in _FORMAT_PATTERNS and pattern is None:
            self._own["pattern"] = _FORMAT_PATTERNS[name]

    def _items(self, key: str) -> None:
        value = self._given[key]
        if isinstance(value, list):  # Before draft 2020-12, a tuple was a list in `items`.
            self._own["prefixItems"] = [self._child(each, key, number) for number, each in enumerate(value)]
        elif key == "items" or isinstance(self._given.get("items"), list):
            self._own["items"] = self._child(value, key)

    def _unevaluated_items(self, key: str) -> None:
        if (rest := self._child(self._given[key], key)) is not True and "items" not in self._own:
            if self._given.keys() & {*_IN_PLACE, *_CONDITIONAL, "contains"}:
                raise UnenforceableError("it depends on other subschemas")
            self._own["items"] = rest

    def _contains(self, key: str) -> None:
        least = self._given.get("minContains", 1)
        if "maxContains" in self._given or least > 100 or not self._rewriter.strict:
            raise UnenforceableError("it has 'maxContains', or a 'minContains' over 100")
        matching = [self._child(self._given[key], key) for _ in range(least)]
        self._parts.append({"prefixItems": matching, "minItems": least})

    def _unique_items(self, key: str) -> None:
        own = self._own
        if not (self._given[key] and self._applies_to("array")) or own.get("maxItems", 2) < 2:
            return
        listed = Outline(self._document, self._given.get("items")).values
        if listed is not None and "prefixItems" not in own:
            values = list(listed.values())
            sizes = range(own.get("minItems", 0), min(own.get("maxItems", len(values)), len(values)) + 1)
            # Where there are too many orders, the items must come in the order of their `enum`.
            for arrange in (itertools.permutations, itertools.combinations)[: 1 + self._rewriter.strict]:
                every = (list(each) for size in sizes for each in arrange(values, size))
                arrays = list(itertools.islice(every, MAX_UNIQUE_ARRAYS + 1))
                self._document.weigh(values, len(arrays))
                if len(arrays) <= MAX_UNIQUE_ARRAYS:
                    others = [kind for kind in TYPES if kind != "array"]
                    self._parts.append({"anyOf": [{"enum": arrays}, {"type": others}]})
                    return
        raise UnenforceableError("the items must come from a short 'enum'")

    def _properties(self, key: str) -> None:
        self._own[key] = {name: self._child(each, key, name) for name, each in self._given[key].items()}

    def _additional_properties(self, key: str) -> None:
        # If the patterns were dropped, the properties that they cover must stay allowed.
        if ("patternProperties" in self._given) == ("patternProperties" in self._own):
            self._own[key] = self._child(self._given[key], key)

    def _pattern_properties(self, key: str) -> None:
        # A regex that only narrows the pattern would let other names escape their schema.
        regexes = [self._regexes(pattern) for pattern in self._given[key]]
        names = [each[0] for each in regexes if len(each) == 1]
        if len(set(names)) < len(regexes) or not self._rewriter.compiles({key: dict.fromkeys(names, True)}):
            raise UnenforceableError("its patterns overlap or have look-aheads")
        schemas = [self._child(each, key, pattern) for pattern, each in self._given[key].items()]
        self._own[key] = dict(zip(names, schemas, strict=True))

    def _unevaluated_properties(self, key: str) -> None:
        rest, parts = self._child(self._given[key], key), list(self._document.conjuncts(self._schema))
        if rest is True or any(part.get("additionalProperties") is not None for part in parts):
            return
        if any(part.keys() & {*_CONDITIONAL, "patternProperties"} for part in parts):
            raise UnenforceableError("it depends on patterns or on which subschemas match")
        names = [
            name for part in parts if type(part.get("properties")) is dict for name in part["properties"]
        ]
        self._document.weigh(names)
        self._parts.append({"properties": dict.fromkeys(names, True), "additionalProperties": rest})

    def _property_names(self, key: str) -> None:
        """Closes the object, and allows the names through `properties` or `patternProperties`."""
        own, merged = self._own, dict[str, Any]()
        for part in self._document.conjuncts(self._given[key]):
            for name in sorted((part.keys() & KEYWORDS) - {"$ref", "allOf"}):
                if merged.setdefault(name, part[name]) != part[name]:
                    raise UnenforceableError(f"it has more than one '{name}'")
        names = self._child(merged, key)
        if names is True or names == {"type": "string"}:
            return
        rest = own.get("additionalProperties", True)
        choices = [Outline(self._document, each).values for each in merged.get("anyOf") or [merged]]
        listed = {name: rest for each in choices for name in (each or {}).values() if isinstance(name, str)}
        patterns = {}
        if None in choices or own.get("patternProperties"):
            patterns = _name_patterns(names, own)
            listed = {}
        required = {} if own.get("patternProperties") else dict.fromkeys(own.get("required", []), rest)
        others = {name: rest for name in listed | required if name not in own.get("properties", {})}
        self._document.weigh(rest, len(others))
        properties = own.get("properties", {}) | others
        is_plain = None not in choices and merged.keys() <= {"type", "enum"}
        for name in properties:
            if not (
                name in listed if is_plain else self._rewriter.compiles({"allOf": [names, {"const": name}]})
            ):
                properties[name] = False
        own |= {"properties": properties, "patternProperties": patterns, "additionalProperties": False}

    def _property_count(self, key: str) -> None:
        own, count = self._own, self._own.pop(key)
        required, properties = set(own.get("required", [])), own.get("properties", {})
        is_closed = own.get("additionalProperties") is False and not own.get("patternProperties")
        if count <= len(required) if key == "minProperties" else is_closed and count >= len(properties):
            return
        if properties.keys() - required and not (is_closed and count == len(required) + 1):
            raise UnenforceableError("the object has optional properties")
        own[key] = count


def _name_patterns(names: Schema, own: dict[str, Any]) -> dict[str, Schema]:
    """Returns `patternProperties` for the object `own` that match only `names`. Both are rewritten."""
    if isinstance(names, bool) or "string" not in types_of(names):
        return {}
    rest, patterns = own.get("additionalProperties", True), own.get("patternProperties")
    lengths = {"minLength", "maxLength"}
    if names.keys() - {"type", *lengths} - (set() if patterns else {"pattern", "format"}):
        raise UnenforceableError("it cannot be written as one pattern")
    if not patterns:
        # A named property would have to fit the pattern's schema too.
        if own.get("properties") and not isinstance(rest, bool):
            raise UnenforceableError("it stands beside both 'properties' and 'additionalProperties'")
        regex = names.get("pattern") or _FORMAT_PATTERNS.get(names.get("format", ""), r"^[\s\S]*$")
        patterns = {} if rest is False else {regex: rest}
    if not names.keys() & lengths:
        return patterns
    bounded = {}
    for regex, schema in patterns.items():
        if (folded := with_lengths(regex, names.get("minLength", 0), names.get("maxLength"))) is None:
            raise UnenforceableError("its length and its pattern cannot be written as one pattern")
        bounded[folded] = schema
    return bounded


def _checked(key: str, value: Any) -> Any:
    """Returns a keyword's value, with a count as an integer that llguidance can read."""
    is_count = key in (*_COUNTS, "minContains", "maxContains")
    is_valid = isinstance(value, KEYWORDS[key]) and not (
        isinstance(value, float) and not math.isfinite(value)
    )
    if is_valid and key == "type":
        is_valid = all(name in TYPES for name in (value if isinstance(value, list) else [value]))
    elif is_valid and key == "required":
        is_valid = all(isinstance(name, str) for name in value)
    elif is_valid and is_count:
        is_valid = value >= 0 and value == int(value)
    if not is_valid:
        raise UnenforceableError(f"{value!r:.100} is not a valid value for it")
    if is_count:
        return min(int(value), _LARGEST_COUNT) if key.startswith("max") else int(value)
    return value


# A step may read what the steps before it wrote. `const` and `enum` come last because llguidance reads the
# keywords before them and the keywords after them as two schemas.
_STEPS: dict[str, Callable[[Node, str], None]] = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), Node._bound),
    "multipleOf": Node._multiple_of,
    "pattern": Node._pattern,
    **dict.fromkeys(("format", "contentEncoding"), Node._format),
    **dict.fromkeys(("prefixItems", "items", "additionalItems"), Node._items),
    "unevaluatedItems": Node._unevaluated_items,
    "properties": Node._properties,
    "patternProperties": Node._pattern_properties,
    "additionalProperties": Node._additional_properties,
    "propertyNames": Node._property_names,
    **dict.fromkeys(("minProperties", "maxProperties"), Node._property_count),
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef"), Node._reference),
    "allOf": Node._all_of,
    "anyOf": Node._any_of,
    "oneOf": Node._one_of,
    "not": Node._not,
    "if": Node._if,
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), Node._dependencies),
    "unevaluatedProperties": Node._unevaluated_properties,
    "contains": Node._contains,
    "uniqueItems": Node._unique_items,
    **dict.fromkeys(("const", "enum"), Node._values),
}
