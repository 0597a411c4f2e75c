"""`response_format`, and the other names under which clients ask for constrained output."""

from typing import Any

import msgspec

from tailrace.conversion import convert
from tailrace.errors import InvalidRequestError
from tailrace.protocols.json_fields import JsonFields
from tailrace.types import GuidedDecodingParams, invalid

# TensorRT-LLM's types of `response_format`: the key that holds each, and our name for it.
_PLAIN_FORMATS = {"json": ("schema", "json"), "regex": ("regex", "regex"), "ebnf": ("ebnf", "grammar")}


class _JsonSchema(msgspec.Struct, forbid_unknown_fields=True):
    """It is always enforced, whatever `strict` says."""

    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


def take_constraint(fields: JsonFields) -> tuple[str, GuidedDecodingParams | None]:
    """The constraint, if there is one, and the field that gave it."""
    given = {
        f"guided_{kind}": {kind: fields.take(f"guided_{kind}")}
        for kind in ("json", "regex", "choice", "grammar")
    }
    given["structured_outputs"] = fields.take("structured_outputs", dict[str, Any], {})
    given["response_format"] = _format_settings(
        fields.take("response_format", dict[str, Any], {"type": "text"})
    )
    used = [name for name, settings in given.items() if any(value is not None for value in settings.values())]
    if not used:
        return "", None
    name = used[-1]
    if len(used) > 1:
        raise InvalidRequestError(f"'{used[0]}' and '{name}' both constrain the output; give only one.", name)
    settings = {key: value for key, value in given[name].items() if value is not None}
    if unknown := settings.keys() - GuidedDecodingParams.__dataclass_fields__.keys():
        raise InvalidRequestError(f"Unknown field '{name}.{min(unknown):.100}'.", name)
    try:
        return name, GuidedDecodingParams(**settings)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"Invalid '{name}': {error}", name) from None


def _format_settings(format: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in format.items() if value is not None}
    settings: dict[str, Any]
    match rest.pop("type", None):
        case "text":
            settings = {}
        case "json_object":
            # llama.cpp's clients put a schema here.
            settings = {"json": rest.pop("schema")} if "schema" in rest else {"json_object": True}
        case "json_schema":
            try:
                settings = {"json": convert(rest.pop("json_schema", None), _JsonSchema).schema}
            except msgspec.ValidationError as error:
                message = f"Invalid 'response_format.json_schema': {error!s:.300}."
                raise InvalidRequestError(message, "response_format") from None
        case "structural_tag":
            return {"structural_tag": rest}
        case str(kind) if kind in _PLAIN_FORMATS:
            key, name = _PLAIN_FORMATS[kind]
            if key not in rest:
                raise InvalidRequestError(f"'response_format.{key}' is required.", "response_format")
            settings = {name: rest.pop(key)}
        case kind:
            kinds = ", ".join(["text", "json_object", "json_schema", "structural_tag", *_PLAIN_FORMATS])
            raise invalid("response_format", f"of type {kinds}", kind)
    if rest:
        raise InvalidRequestError(f"Unknown field 'response_format.{min(rest):.100}'.", "response_format")
    return settings
