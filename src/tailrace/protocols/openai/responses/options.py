"""The options for a response's text and reasoning, which a request or an item of its input may set."""

from typing import Annotated, Any, Literal

from tailrace.protocols.effort import EffortLevel
from tailrace.protocols.schemas import Cacheable, Json, unsupported
from tailrace.types import GuidedDecodingParams

Summary = Literal["auto", "concise", "detailed"]

# No open model has a setting for verbosity, so it is asked for in words.
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class PlainText(Cacheable, tag="text"):
    pass


class JsonObjectText(Cacheable, tag="json_object"):
    pass


class JsonSchemaText(Cacheable, tag="json_schema"):
    """The schema is always enforced, whatever `strict` says. The description is shown to the model."""

    name: str
    schema: Json
    description: str | None = None
    strict: bool | None = None


TextFormat = PlainText | JsonObjectText | JsonSchemaText


class TextOptions(Cacheable):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None

    def constraint(self) -> GuidedDecodingParams | None:
        match self.format:
            case JsonObjectText():
                return GuidedDecodingParams(json_object=True)
            case JsonSchemaText(schema=schema):
                return GuidedDecodingParams(json=schema)
        return None

    def instructions(self) -> list[str | None]:
        """What these options have to tell the model."""
        purpose = self.format.description if isinstance(self.format, JsonSchemaText) else None
        return [purpose, _VERBOSITY.get(self.verbosity or "")]


class ReasoningOptions(Cacheable):
    effort: EffortLevel | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    # The reasoning is returned whole, so no summary is made.
    summary: Summary | None = None
    generate_summary: Summary | None = None
    mode: Annotated[Any, unsupported("standard")] = None
    experimental: Annotated[Any, unsupported({})] = None


class TextUpdate(Cacheable):
    format: TextFormat | None = None


class ReasoningUpdate(Cacheable):
    effort: EffortLevel | None = None
    experimental: Annotated[Any, unsupported({})] = None
