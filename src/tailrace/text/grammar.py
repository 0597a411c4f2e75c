"""Translates each kind of guided decoding constraint into llguidance's Lark syntax."""

import json
import re
from contextlib import suppress
from typing import Any, Literal

import msgspec

from tailrace.conversion import convert
from tailrace.errors import InvalidRequestError
from tailrace.text.json_schema import check_references, enforceable
from tailrace.text.schema_logic import SchemaError
from tailrace.types import GuidedDecodingParams

# With flexible whitespace, a small model can emit spaces forever without violating the schema.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Translating a chain of GBNF rules takes time quadratic in its length.
MAX_GBNF_RULES = 10_000
# Reading a schema inside a Lark grammar can take time linear in the whole grammar's length.
MAX_LARK_SCHEMAS = 10_000

# Detects Lark syntax. llguidance's own check takes quadratic time on a run of blank lines.
_LARK_MARK = re.compile(r"(?m)^[^\S\n]*(%llguidance\b|start\s*:)")
_LARK_SCHEMA = re.compile(r"%json\s*(?=\{)")


class _Structure(msgspec.Struct, forbid_unknown_fields=True):
    begin: str
    schema: dict[str, Any]
    end: str


class _Content(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    json_schema: dict[str, Any]


class _Tag(msgspec.Struct, forbid_unknown_fields=True):
    begin: str
    content: _Content
    end: str
    type: Literal["tag"] = "tag"


class _TriggeredTags(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["triggered_tags"]
    triggers: list[str]
    tags: list[_Tag]


class _StructuralTag(msgspec.Struct, forbid_unknown_fields=True):
    """A structural tag, in either the `structures` form or the `format` form."""

    type: Literal["structural_tag"] = "structural_tag"
    structures: list[_Structure] = []
    triggers: list[str] = []
    format: _TriggeredTags | None = None


def lark_of(guided: GuidedDecodingParams) -> str:
    import llguidance

    try:
        if guided.json is not None or guided.json_object:
            return f"start: %json {_schema_text({'type': 'object'} if guided.json_object else guided.json)}\n"
        if guided.regex is not None:
            # Restrict \d to ASCII: Unicode has hundreds of other digits, and small models do pick them.
            regex = llguidance.regex_to_lark(guided.regex, "d")
            return f"start: /{regex}/\n" if regex else 'start: ""\n'
        if guided.choice is not None:
            return f"start: {' | '.join(map(quoted, guided.choice))}\n"
        if guided.structural_tag is not None:
            return _structural_lark(guided.structural_tag)
        return _as_lark(guided.grammar or "")
    except SchemaError as error:
        raise InvalidRequestError(
            f"'guided_decoding' cannot be compiled: {error}", "guided_decoding"
        ) from None
    except Exception as error:  # The GBNF parser raises plain `Exception`s.
        raise InvalidRequestError(
            f"'guided_decoding' is malformed: {error!s:.500}", "guided_decoding"
        ) from None


def quoted(text: str) -> str:
    """Returns a Lark string literal. The syntax is JSON's, except that DEL must be escaped."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if _LARK_MARK.search(grammar):
        _check_schemas(grammar)
        return grammar
    if (rules := grammar.count("::=")) > MAX_GBNF_RULES:
        raise ValueError(f"it has {rules} rules, and the limit for GBNF is {MAX_GBNF_RULES}")
    return gbnf_to_lark(grammar)


def _check_schemas(lark: str) -> None:
    """A schema inside a Lark grammar is not rewritten, but it has the same limit on references."""
    starts = [found.end() for found in _LARK_SCHEMA.finditer(lark)]
    if len(starts) > MAX_LARK_SCHEMAS:
        raise ValueError(f"it has {len(starts)} JSON schemas, and the limit is {MAX_LARK_SCHEMAS}")
    decoder = json.JSONDecoder()
    for start in starts:
        with suppress(json.JSONDecodeError):  # It is in a string or a comment, or llguidance will refuse it.
            check_references(decoder.raw_decode(lark, start)[0])


def _schema_text(schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        schema = json.loads(schema)
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    options = schema.get("x-guidance")
    is_lenient = isinstance(options, dict) and options.get("lenient") is True
    rewritten = enforceable(schema, strict=not is_lenient)
    return json.dumps({"x-guidance": JSON_LAYOUT, **rewritten}, allow_nan=False)


def _structural_lark(given: str | dict[str, Any]) -> str:
    from llguidance import StructTag

    spec = convert(json.loads(given) if isinstance(given, str) else given, _StructuralTag)
    structures, triggers = spec.structures, spec.triggers
    if spec.format is not None:
        structures += [_Structure(tag.begin, tag.content.json_schema, tag.end) for tag in spec.format.tags]
        triggers += spec.format.triggers
    if not structures:
        raise ValueError("a structural tag needs at least one structure")
    tags = []
    for each in structures:
        trigger = next((trigger for trigger in triggers if trigger and each.begin.startswith(trigger)), None)
        if trigger is None:
            raise ValueError(f"{each.begin!r} starts with none of the triggers")
        tags.append(
            StructTag(trigger=trigger, begin=each.begin, grammar=_schema_text(each.schema), end=each.end)
        )
    return StructTag.to_grammar(tags, assume_special=False)
