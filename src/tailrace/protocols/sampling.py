"""Sampling options and constraints under the names of `/v1/completions`, for each protocol that uses them."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.requests import METADATA_LIMITS, GenerationRequest
from tailrace.protocols.schemas import (
    CHECKED_LATER,
    ONE_PARAM,
    Converter,
    Json,
    Schema,
    Unchecked,
    rule,
    unsupported,
)
from tailrace.protocols.turn import field_names
from tailrace.service import ModelService, Prompt, Request
from tailrace.types import MAX_COUNT, GuidedDecodingParams, checked_integer, invalid

MAX_REPORTED_LOGPROBS = 2**23
COMPLETION_DEFAULT_MAX_TOKENS = 16
NO_LIMIT = -1


def token_limit(least: int) -> msgspec.Meta:
    """The most tokens to generate. llama.cpp's clients send -1 for as many as fit."""

    def check(_: Converter, path: str, value: Any) -> int:
        return NO_LIMIT if value == NO_LIMIT else checked_integer(path, value, least, MAX_COUNT)

    return rule(check, maximum=MAX_COUNT, allOf=[{"anyOf": [{"const": NO_LIMIT}, {"minimum": least}]}])


class _Constraint(Schema):
    def settings(self) -> Json:
        """The arguments of `GuidedDecodingParams`, which checks them. Empty if nothing is constrained."""
        return self.given()


class StructuredOutputs(_Constraint):
    json: Unchecked[Json | str] = None
    regex: Unchecked[str] = None
    grammar: Unchecked[str] = None
    json_object: Unchecked[bool] = None
    choice: Unchecked[list[str]] = None
    structural_tag: Unchecked[Json | str] = None


class TextFormat(_Constraint, tag="text"):
    pass


class JsonObjectFormat(_Constraint, tag="json_object"):
    schema: Unchecked[Json | str] = None  # llama.cpp's clients put a schema here.

    def settings(self) -> Json:
        return {"json_object": True} if self.schema is None else {"json": self.schema}


class NamedJsonSchema(Schema):
    """It is always enforced, whatever `strict` says."""

    schema: Json = msgspec.field(default_factory=lambda: {"type": "object"})
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class JsonSchemaFormat(_Constraint, tag="json_schema"):
    json_schema: NamedJsonSchema

    def settings(self) -> Json:
        return {"json": self.json_schema.schema}


class StructuralTagFormat(_Constraint, tag="structural_tag"):
    structures: Unchecked[list[Json]] = None
    triggers: Unchecked[list[str]] = None
    format: Unchecked[Json] = None

    def settings(self) -> Json:
        return {"structural_tag": self.given()}


# The next three are TensorRT-LLM's.
class JsonFormat(_Constraint, tag="json"):
    schema: Annotated[Json | str, CHECKED_LATER]

    def settings(self) -> Json:
        return {"json": self.schema}


class RegexFormat(_Constraint, tag="regex"):
    regex: str


class EbnfFormat(_Constraint, tag="ebnf"):
    ebnf: str

    def settings(self) -> Json:
        return {"grammar": self.ebnf}


ResponseFormat = (
    TextFormat
    | JsonObjectFormat
    | JsonSchemaFormat
    | StructuralTagFormat
    | JsonFormat
    | RegexFormat
    | EbnfFormat
)


class SamplingRequest(GenerationRequest, kw_only=True):
    """What completions, chat and KServe's text models have in common."""

    synonyms: ClassVar[dict[str, str]] = {"bad_words": "bad"}
    """The fields that `SamplingParams` has under another name, and that name."""
    token_limits: ClassVar[tuple[str, ...]] = ("max_tokens",)
    """The fields that bound the output's length. The lowest holds."""

    max_tokens: Annotated[int | None, token_limit(0)] = None
    min_tokens: Unchecked[int] = None
    n: Unchecked[int] = None
    best_of: Unchecked[int] = None
    use_beam_search: Unchecked[bool] = None
    length_penalty: Unchecked[float] = None
    early_stopping: Unchecked[bool | int | str] = None
    stop: Unchecked[str | list[str]] = None
    stop_token_ids: Unchecked[list[int]] = None
    include_stop_str_in_output: Unchecked[bool] = None
    ignore_eos: Unchecked[bool] = None
    skip_special_tokens: Unchecked[bool] = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Unchecked[int] = None
    prompt_logprobs: Unchecked[int] = None
    logit_bias: Json | None = None
    bad_words: Unchecked[list[str]] = None
    allowed_token_ids: Unchecked[list[int]] = None

    response_format: Annotated[ResponseFormat | None, ONE_PARAM] = None
    structured_outputs: Annotated[StructuredOutputs | None, ONE_PARAM] = None
    guided_json: Unchecked[Json | str] = None
    guided_regex: Unchecked[str] = None
    guided_choice: Unchecked[list[str]] = None
    guided_grammar: Unchecked[str] = None

    # These describe the caller, or say how to cache, bill or record a request.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json | None = None
    service_tier: str | None = None
    store: bool | None = None
    spaces_between_special_tokens: bool | None = None
    metadata: Annotated[Json | None, METADATA_LIMITS] = None

    echo: Annotated[Any, unsupported(False)] = None
    top_p_min: Annotated[Any, unsupported(0)] = None
    return_context_logits: Annotated[Any, unsupported(False)] = None
    disaggregated_params: Annotated[Any, unsupported()] = None

    @property
    def has_grammar(self) -> bool:
        # Bans are compiled against the whole vocabulary, as a grammar is.
        return bool(self.constraints() or self.bad_words or self.allowed_token_ids)

    def constraints(self) -> dict[str, Json]:
        """The arguments of `GuidedDecodingParams`, by the field that gave them."""
        guided = {
            "json": self.guided_json,
            "regex": self.guided_regex,
            "choice": self.guided_choice,
            "grammar": self.guided_grammar,
        }
        found = {f"guided_{kind}": {kind: value} for kind, value in guided.items() if value is not None}
        objects = {"structured_outputs": self.structured_outputs, "response_format": self.response_format}
        for name, constraint in objects.items():
            if constraint is not None and (settings := constraint.settings()):
                found[name] = settings
        return found


class Sampling:
    """A request's `SamplingParams`, and the admission of its prompts with them."""

    def __init__(self, request: SamplingRequest, vocab_size: int, **overrides: Any) -> None:
        constraint_field, guided = _constraint(request)
        self.names = {"guided_decoding": constraint_field}
        """What this request calls the settings that the service's errors may name."""
        limits = {
            name: limit for name in request.token_limits if (limit := getattr(request, name)) is not None
        }
        bounds = {name: limit for name, limit in limits.items() if limit != NO_LIMIT}
        self.names["max_tokens"] = lowest = min(bounds, key=bounds.__getitem__, default="max_tokens")
        self._is_unlimited = bool(limits) and not bounds
        settings = self._renamed(request) | overrides
        with field_names(self.names):
            self.params = request.sampling_params(
                max_tokens=bounds.get(lowest),
                logit_bias=_logit_bias(request.logit_bias, vocab_size),
                guided_decoding=guided,
                **settings,
            )
        self.cache_salt = request.cache_salt

    def _renamed(self, request: SamplingRequest) -> Json:
        settings: Json = {}
        for theirs, ours in request.synonyms.items():
            if (value := getattr(request, theirs)) is None:
                continue
            if settings.get(ours, getattr(request, ours, None)) not in (None, value):
                other = self.names.get(ours, ours)
                raise InvalidRequestError(f"'{other}' and '{theirs}' are one setting, but differ.", theirs)
            settings[ours], self.names[ours] = value, theirs
        return settings

    def admit(
        self,
        service: ModelService,
        prompts: Iterable[Prompt],
        default_max_tokens: int | None,
        echo_logprobs: int | None = None,
    ) -> list[Request]:
        params = self.params
        if echo_logprobs is not None:
            params = dataclasses.replace(
                params, prompt_logprobs=max(echo_logprobs, params.prompt_logprobs or 0)
            )
        fallbacks = {"temperature": 1.0, "max_tokens": None if self._is_unlimited else default_max_tokens}
        with field_names(self.names):
            requests = service.admission.admit_all(prompts, params, self.cache_salt, fallbacks)
        if (count := sum(map(_most_logprobs, requests))) > MAX_REPORTED_LOGPROBS:
            raise InvalidRequestError(
                f"The reply could hold {count} logprobs, over the limit of {MAX_REPORTED_LOGPROBS}. "
                "Lower max_tokens, n or the number of logprobs.",
                "logprobs",
            )
        return requests


def _constraint(request: SamplingRequest) -> tuple[str, GuidedDecodingParams | None]:
    """The field that gives the constraint, and the constraint, if there is one."""
    if not (constraints := request.constraints()):
        return "", None
    *others, name = constraints
    if others:
        message = f"'{others[0]}' and '{name}' both constrain the output; give only one."
        raise InvalidRequestError(message, name)
    try:
        return name, GuidedDecodingParams(**constraints[name])
    except InvalidRequestError as error:
        raise InvalidRequestError(f"Invalid '{name}': {error}", name) from None


def _logit_bias(bias: Json | None, vocab_size: int) -> dict[int, Any] | None:
    if bias and len(bias) > vocab_size:
        message = f"'logit_bias' has {len(bias)} entries, but the model has only {vocab_size} tokens."
        raise InvalidRequestError(message, "logit_bias")
    for key in bias or ():
        if not (key.isascii() and key.isdigit() and len(key) <= 10):
            raise invalid("logit_bias", "keyed by token ids", key)
    return None if bias is None else {int(key): amount for key, amount in bias.items()}


def _most_logprobs(request: Request) -> int:
    params = request.params
    scored = (params.logprobs, request.max_tokens), (params.prompt_logprobs, len(request.prompt.token_ids))
    return params.n * sum((top + 1) * tokens for top, tokens in scored if top is not None)
