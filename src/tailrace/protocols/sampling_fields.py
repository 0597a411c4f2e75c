"""Sampling options under the names of `/v1/completions`, for every protocol that uses those."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.protocols.constraints import take_constraint
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.metadata import take_metadata
from tailrace.protocols.turn import field_names
from tailrace.service import ModelService, Prompt, Request
from tailrace.types import SamplingParams, invalid

MAX_REPORTED_LOGPROBS = 2**23
COMPLETION_DEFAULT_MAX_TOKENS = 16

# These go to SamplingParams as they are, and it checks them.
_SAMPLING_FIELDS = (
    *("n", "best_of", "seed", "temperature", "top_k", "top_p", "min_p", "min_tokens"),
    *(
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
    ),
    *("use_beam_search", "length_penalty", "early_stopping"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos"),
    *("skip_special_tokens", "add_special_tokens", "truncate_prompt_tokens", "prompt_logprobs"),
)
# These describe the caller, or ask for what we do anyway.
_ACCEPTED_FIELDS = {
    "user": str,
    "safety_identifier": str,
    "prompt_cache_key": str,
    "spaces_between_special_tokens": bool,
}
# Features that we lack, each with the values that turn it off.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "top_p_min": (0,),
    "return_context_logits": (False,),
    "disaggregated_params": (),
    "priority": (0, 0.5),
    "store": (False,),
    "service_tier": ("auto", "default"),
    "prompt_cache_retention": ("in_memory", "in-memory"),
}


class SamplingFields:
    """`settings` are the route's own contribution to `SamplingParams`, `max_tokens` among them."""

    def __init__(self, fields: JsonFields, vocab_size: int, **settings: Any) -> None:
        for name, kind in _ACCEPTED_FIELDS.items():
            fields.take(name, kind)
        take_metadata(fields)
        for name, neutral in _NEUTRAL_VALUES.items():
            fields.require_neutral(name, *neutral)
        given = {name: value for name in _SAMPLING_FIELDS if (value := fields.take(name)) is not None}
        constraint_field, guided = take_constraint(fields)
        self.names = {"guided_decoding": constraint_field}
        """What this request calls the settings that the service's errors may name."""
        self.params = SamplingParams(
            **settings | given, logit_bias=_logit_bias(fields, vocab_size), guided_decoding=guided
        )
        self.cache_salt: str | None = fields.take("cache_salt", str)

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
        fallbacks = {"temperature": 1.0, "max_tokens": default_max_tokens}
        with field_names(self.names):
            requests = service.admission.admit_all(prompts, params, self.cache_salt, fallbacks)
        if (count := sum(map(_most_logprobs, requests))) > MAX_REPORTED_LOGPROBS:
            raise InvalidRequestError(
                f"The reply could hold {count} logprobs, over the limit of {MAX_REPORTED_LOGPROBS}. "
                "Lower max_tokens, n or the number of logprobs.",
                "logprobs",
            )
        return requests


def _logit_bias(fields: JsonFields, vocab_size: int) -> dict[int, Any] | None:
    bias = fields.take("logit_bias", dict[str, Any])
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
