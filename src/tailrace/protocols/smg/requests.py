"""Converts SMG's request messages into the service's requests, with the defaults of `/v1/completions`."""

import dataclasses
import time
from typing import Any

import numpy as np
from smg_grpc_proto.generated import trtllm_service_pb2 as proto

from tailrace.errors import ContextLengthError, InvalidRequestError
from tailrace.protocols.turn import field_names
from tailrace.service import Encodings, Generation, ImageSource, ModelService, Prompt, Request
from tailrace.service.images.limits import MAX_IMAGES
from tailrace.service.prompts import require_task
from tailrace.types import (
    MAX_BAD_WORDS,
    MAX_COUNT,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKEN_IDS,
    MAX_TOKEN_IDS,
    GuidedDecodingParams,
    SamplingParams,
    invalid,
)

SAMPLING_INTEGERS = ("top_k", "seed", "min_tokens", "early_stopping")
SAMPLING_FLOATS = (
    *("temperature", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "length_penalty"),
)
HONOURED = frozenset(
    {
        *("request_id", "max_tokens", "streaming", "embedding_bias", "cache_salt_id", "arrival_time"),
        *("stop", "stop_token_ids", "ignore_eos", "include_stop_token_in_output", "bad", "bad_token_ids"),
        *("tokenized.input_token_ids", "guided_decoding.guide_type", "guided_decoding.guide"),
        *(
            f"sampling_config.{name}"
            for name in ("num_return_sequences", "beam_width", *SAMPLING_INTEGERS, *SAMPLING_FLOATS)
        ),
        *("output_config.logprobs", "output_config.prompt_logprobs", "multimodal_input.image_data"),
        # The first is only informative, and the second is our behaviour anyway.
        *("tokenized.original_text", "output_config.exclude_input_from_output"),
    }
)
# Features that we lack, each with the values that turn it off. Leaving the field out always does.
REFUSED: dict[str, tuple[Any, ...]] = {
    "tokenized.query_token_ids": (),
    "sampling_config.beam_width_array": ([1],),
    "sampling_config.beam_search_diversity_rate": (0,),
    "sampling_config.top_p_min": (0,),
    "sampling_config.top_p_reset_ids": (),
    "sampling_config.top_p_decay": (1,),
    "sampling_config.prompt_ignore_length": (0,),
    "sampling_config.no_repeat_ngram_size": (0,),
    "output_config.return_context_logits": (),
    "output_config.return_generation_logits": (),
    "output_config.return_encoder_output": (),
    "output_config.return_perf_metrics": (),
    "lora_config": (),
    "prompt_tuning_config": (),
    "kv_cache_retention": (),
    "lookahead_config": (),
    "disaggregated_params.request_type": (),
    "disaggregated_params.ctx_request_id": (),
    "disaggregated_params.context_phase_params": (),
}
_GROUPS = frozenset(path.partition(".")[0] for path in (*HONOURED, *REFUSED) if "." in path)


def refuse_unsupported(message: Any, prefix: str = "") -> None:
    for field, value in message.ListFields():
        path = prefix + field.name
        if path in _GROUPS:
            refuse_unsupported(value, f"{path}.")
        elif path not in HONOURED and value not in (neutral := REFUSED.get(path, ())):
            choices = "".join(f", or set it to {each}" for each in neutral[:1])
            raise InvalidRequestError(f"'{path}' is not supported: leave it out{choices}.", path)


# This many fit in one message, at up to 15 bytes each.
MAX_REPORTED_LOGPROBS = 2**21
MAX_ARRIVAL_SKEW_SECONDS = 86400

ADD_SPECIAL_TOKENS = "add_special_tokens"
_PROMPT = "tokenized.input_token_ids"
_IMAGES = "multimodal_input.image_data"
_FALLBACKS = {"temperature": 1.0, "max_tokens": 16}
_FIELD_NAMES = {
    "n": "sampling_config.num_return_sequences",
    **dict.fromkeys(("best_of", "use_beam_search"), "sampling_config.beam_width"),
    "logit_bias": "embedding_bias",
    **{name: f"sampling_config.{name}" for name in (*SAMPLING_INTEGERS, *SAMPLING_FLOATS)},
    **{name: f"output_config.{name}" for name in ("logprobs", "prompt_logprobs")},
}
_GUIDES: dict[int, str] = {
    proto.GuidedDecodingParams.GUIDE_TYPE_JSON_SCHEMA: "json",
    proto.GuidedDecodingParams.GUIDE_TYPE_REGEX: "regex",
    proto.GuidedDecodingParams.GUIDE_TYPE_EBNF_GRAMMAR: "grammar",
    proto.GuidedDecodingParams.GUIDE_TYPE_STRUCTURAL_TAG: "structural_tag",
}


def generation_of(service: ModelService, message: proto.GenerateRequest) -> Generation:
    require_task(service.info, "generate")
    refuse_unsupported(message)
    with field_names(_FIELD_NAMES):
        params = sampling_params(message, service.info.vocab_size)
        service.check_room(params.n)
        salt = str(message.cache_salt_id) if message.HasField("cache_salt_id") else None
        prompt = _prompt(service, message, salt)
        # The gateway asks for 2048 tokens, whatever the context has room for.
        room = max(1, service.info.max_seq_len - len(prompt.token_ids), params.min_tokens or 0)
        if (params.max_tokens or 0) > room:
            params = dataclasses.replace(params, max_tokens=room)
        request = service.admission.admit(prompt, params, salt, _FALLBACKS)
    _check_reply_size(request)
    return Generation([request], service.tokenizer, streaming=message.streaming)


def encodings_of(service: ModelService, message: proto.EmbedRequest, add_special_tokens: object) -> Encodings:
    """The message has no field for `add_special_tokens`, so that is the call's metadata, or None."""
    require_task(service.info, "embed")
    refuse_unsupported(message)
    items = [_token_ids(service, message.tokenized, 0)]
    if add_special_tokens is None:
        opt_out = f"send the metadata '{ADD_SPECIAL_TOKENS}' as true to add those tokens, or else as false"
        service.encoder.require_special_tokens(items, _PROMPT, opt_out)
    elif add_special_tokens not in ("true", "false"):
        raise invalid(ADD_SPECIAL_TOKENS, "true or false", add_special_tokens)
    return Encodings(service.encoder.texts(items, _PROMPT, add_special_tokens=add_special_tokens == "true"))


def sampling_params(message: proto.GenerateRequest, vocab_size: int) -> SamplingParams:
    settings: dict[str, Any] = {}
    for field, value in *message.sampling_config.ListFields(), *message.output_config.ListFields():
        if field.name in SAMPLING_FLOATS:
            settings[field.name] = _as_written(value)
        elif field.name in (*SAMPLING_INTEGERS, "logprobs", "prompt_logprobs"):
            settings[field.name] = value
    if message.sampling_config.beam_width not in (0, 1):
        settings |= {"use_beam_search": True, "best_of": message.sampling_config.beam_width}
    # One item over a limit is enough for the request to be refused, so no more are copied.
    stop = message.stop[: MAX_STOP_STRINGS + 1]
    return SamplingParams(
        **settings,
        # For these two fields, proto3 cannot distinguish 0 from unset.
        max_tokens=min(message.max_tokens, MAX_COUNT) or None,
        n=message.sampling_config.num_return_sequences or 1,
        logit_bias=_logit_bias(message, vocab_size),
        stop=stop,
        stop_token_ids=message.stop_token_ids[: MAX_STOP_TOKEN_IDS + 1],
        bad=message.bad[: MAX_BAD_WORDS + 1] or None,
        bad_token_ids=message.bad_token_ids[: MAX_TOKEN_IDS + 1] or None,
        ignore_eos=message.ignore_eos,
        guided_decoding=_constraint(message.guided_decoding),
        detokenize=any(stop),  # The client makes the text. We need it only to find a stop.
    )


def arrival_time(message: proto.GenerateRequest) -> float:
    """On the monotonic clock, and never in the future."""
    age = time.time() - message.arrival_time if message.HasField("arrival_time") else 0.0
    if not abs(age) <= MAX_ARRIVAL_SKEW_SECONDS:
        raise invalid("arrival_time", "a Unix time in seconds, within a day of now", message.arrival_time)
    return time.monotonic() - max(age, 0.0)


def _as_written(value: float) -> float:
    """The shortest decimal that gives this float32: 0.7, where the wire has 0.699999988."""
    return float(str(np.float32(value)))


def _prompt(service: ModelService, message: proto.GenerateRequest, cache_salt: str | None) -> Prompt:
    ids, tokenizer = _token_ids(service, message.tokenized, 1), service.tokenizer
    # Nothing marks a chat, but its turns end with the tokenizer's EOS, and then the reply must too.
    is_chat = tokenizer is not None and tokenizer.eos_token_id in ids
    # One more than the limit is enough to be refused, and a message can hold millions.
    files = message.multimodal_input.image_data[: MAX_IMAGES + 1]
    sources = [ImageSource(data, f"{_IMAGES}[{at}]") for at, data in enumerate(files)]
    images = service.prompts.read_images(sources, _IMAGES, cache_salt)
    return service.prompts.from_ids(ids, _PROMPT, is_chat=is_chat, images=images)


def _token_ids(service: ModelService, tokenized: proto.TokenizedInput, least_output: int) -> list[int]:
    """Checks the length before copying, since a message can hold tens of millions."""
    length, context = len(tokenized.input_token_ids), service.info.max_seq_len
    if length + least_output > context:
        raise ContextLengthError(
            f"This model's maximum context length is {context} tokens, but the request needs "
            f"{length + least_output}: {length} in the prompt and {least_output} for the output.",
            _PROMPT,
        )
    return list(tokenized.input_token_ids)


def _logit_bias(message: proto.GenerateRequest, vocab_size: int) -> dict[int, float] | None:
    if not (bias := message.embedding_bias):
        return None
    if len(bias) != vocab_size:
        text = f"'embedding_bias' has {len(bias)} values, but needs one for each of the {vocab_size} tokens."
        raise InvalidRequestError(text, "embedding_bias")
    return {token: _as_written(amount) for token, amount in enumerate(bias) if amount}


def _constraint(guided: proto.GuidedDecodingParams) -> GuidedDecodingParams | None:
    kind = guided.guide_type
    if kind in _GUIDES:
        settings: dict[str, Any] = {_GUIDES[kind]: guided.guide}
        return GuidedDecodingParams(**settings)
    if kind not in (guided.GUIDE_TYPE_UNSPECIFIED, guided.GUIDE_TYPE_JSON):
        raise invalid("guided_decoding.guide_type", "one of the values of GuideType", kind)
    if guided.guide:
        raise invalid("guided_decoding.guide", f"empty with {guided.GuideType.Name(kind)}", guided.guide)
    return GuidedDecodingParams(json_object=True) if kind == guided.GUIDE_TYPE_JSON else None


def _check_reply_size(request: Request) -> None:
    params = request.params
    scored = (params.logprobs, request.max_tokens), (params.prompt_logprobs, len(request.prompt.token_ids))
    count = params.n * sum((top + 1) * tokens for top, tokens in scored if top is not None)
    if count > MAX_REPORTED_LOGPROBS:
        raise InvalidRequestError(
            f"The reply could hold {count} logprobs, over the limit of {MAX_REPORTED_LOGPROBS}. "
            "Lower max_tokens, num_return_sequences or the number of logprobs.",
            "output_config.logprobs",
        )
