"""Rewrites a JSON schema into one that llguidance compiles.

The result is built afresh from the keywords that can forbid a value, so annotations and unused definitions
go, and every reference points into a new `$defs`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tailrace.text.schema_keywords import Node
from tailrace.text.schema_logic import (
    KEYWORDS,
    MAX_DEPTH,
    Document,
    Outline,
    Schema,
    SchemaError,
    UnenforceableError,
)

# llguidance follows references by recursion, and a few thousand levels overflow its stack.
MAX_REFERENCE_LEVELS = 1_500
# Patterns and the like are tried in llguidance one by one, which takes up to milliseconds each.
MAX_PATTERNS = 500
_DEFINITION = re.compile(r"#/\$defs/[\w.-]+")
_LONGEST_CACHED = 2**14
# A longer result is left to the compiling threads, which have a time limit.
_LONGEST_TRIED = 2**16

# A tool's schema falls back on these when its keywords compile one by one but not together.
_STRUCTURAL = {"type", "properties", "required", "additionalProperties", "items", "prefixItems"}
_STRUCTURAL |= {"enum", "const", "nullable", "anyOf", "oneOf", "$ref", "patternProperties"}


def enforceable(schema: dict[str, Any], *, strict: bool) -> dict[str, Any]:
    """Returns a schema for llguidance, and leaves the given one as it is.

    With `strict`, whatever fits the result fits the original, and a keyword that cannot be enforced raises
    a `SchemaError` that names it and its path. Without, such a keyword is dropped, and nothing is raised.
    """
    options = {"x-guidance": schema["x-guidance"]} if "x-guidance" in schema else {}
    if strict:
        try:
            return Rewriter(schema, True, set(KEYWORDS)).result() | options
        except RecursionError:
            raise SchemaError("a value in the schema is nested too deeply") from None
    for keywords in set(KEYWORDS), _STRUCTURAL, {"type"}:
        with suppress(ValueError, RecursionError):
            result = Rewriter(schema, False, keywords).result()
            if len(repr(result)) > _LONGEST_TRIED or _compiles(result):
                return result | options
    return options


def check_references(schema: dict[str, Any]) -> None:
    """Refuses a schema whose references might lead llguidance too deep. No path takes a reference twice."""
    definitions, every = schema.get("$defs"), list(_references(schema))
    levels = sum(depth for _, depth in every)
    if isinstance(definitions, dict) and all(_DEFINITION.fullmatch(uri) for uri, _ in every):
        # Here a path enters each definition once, and leaves it by one reference.
        levels = sum(
            max((depth for _, depth in _references(each)), default=0) for each in definitions.values()
        )
    if levels > MAX_REFERENCE_LEVELS:
        raise SchemaError(f"the schema's definitions nest over {MAX_REFERENCE_LEVELS} levels in all")


def _references(schema: Any) -> Iterator[tuple[str, int]]:
    """Yields each `$ref` with how many objects deep it is. Under an `$id`, its address is given as empty."""
    stack = [(schema, 1, False)]
    while stack:
        node, depth, is_rebased = stack.pop()
        if isinstance(node, list):
            stack += [(each, depth, is_rebased) for each in node if isinstance(each, dict | list)]
        elif isinstance(node, dict):
            is_rebased |= depth > 1 and any(isinstance(node.get(key), str) for key in ("$id", "id"))
            if isinstance(node.get("$ref"), str):
                yield "" if is_rebased else node["$ref"], depth
            stack.append((list(node.values()), depth + 1, is_rebased))


def _compiles(schema: Schema) -> bool:
    """Asks llguidance, which also refuses a schema that no value fits."""
    try:
        text = json.dumps(schema, allow_nan=False, ensure_ascii=False)
        return (_is_valid if len(text) <= _LONGEST_CACHED else _is_valid.__wrapped__)(text)
    except ValueError:  # JSON has neither NaN nor lone surrogates.
        return False


@lru_cache(1024)
def _is_valid(text: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: %json {text}\n"))


class Rewriter:
    """One pass over a root schema, which reads only `keywords` and collects the definitions in use."""

    def __init__(self, root: dict[str, Any], strict: bool, keywords: set[str]) -> None:
        self.document = Document(root)
        self.strict = strict
        self.keywords = keywords
        self._numbers: dict[int, int] = {}
        self._definitions: list[tuple[Schema, str]] = []
        self._checked: dict[str, bool] = {}

    def result(self) -> dict[str, Any]:
        root = self.rewrite(self.document.root, "#", 0)
        if root is False:
            raise SchemaError("no value fits the schema")
        # The list grows as it is read, so that a chain of references takes no stack.
        definitions = {str(n): self.rewrite(*each, 0) for n, each in enumerate(self._definitions)}
        result = ({} if root is True else root) | ({"$defs": definitions} if definitions else {})
        check_references(result)
        return result

    def rewrite(self, schema: Any, path: str, depth: int) -> Schema:
        if isinstance(schema, bool):
            return schema
        if isinstance(schema, dict) and depth <= MAX_DEPTH:
            self.document.spend(5 + len(schema))
            return Node(self, schema, path, depth).result()
        if self.strict:
            fault = f"is over {MAX_DEPTH} levels deep" if depth > MAX_DEPTH else "is not an object or boolean"
            raise SchemaError(f"the schema {fault} at {path:.200}")
        return True

    def reference(self, target: Schema, path: str) -> Schema:
        # llguidance refuses a definition that nothing fits, even for an optional property.
        if not Outline(self.document, target).types:
            return False
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._definitions)
            self._definitions.append((target, path))
        return {"$ref": f"#/$defs/{self._numbers[id(target)]}"}

    def compiles(self, schema: Schema) -> bool:
        if (key := repr(schema)) not in self._checked:
            if len(self._checked) == MAX_PATTERNS:
                raise UnenforceableError(f"the schema has over {MAX_PATTERNS} different patterns")
            self.document.spend(len(key) // 4)
            self._checked[key] = _compiles(schema)
        return self._checked[key]
