"""The fate of each request field. One in neither table is refused, so a newer proto cannot slip one by."""

from typing import Any

from tailrace.errors import InvalidRequestError

SAMPLING_INTEGERS = ("top_k", "seed", "min_tokens", "early_stopping")
SAMPLING_FLOATS = (
    *("temperature", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "length_penalty"),
)
HONOURED = frozenset(
    {
        *("request_id", "max_tokens", "streaming", "embedding_bias", "cache_salt_id", "arrival_time"),
        *("stop", "stop_token_ids", "ignore_eos", "include_stop_token_in_output"),
        *("tokenized.input_token_ids", "guided_decoding.guide_type", "guided_decoding.guide"),
        *(
            f"sampling_config.{name}"
            for name in ("num_return_sequences", "beam_width", *SAMPLING_INTEGERS, *SAMPLING_FLOATS)
        ),
        *("output_config.logprobs", "output_config.prompt_logprobs", "multimodal_input.image_data"),
        # A note for people, and what we do anyway.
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
    "bad": (),
    "bad_token_ids": (),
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
