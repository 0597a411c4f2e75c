"""The fields that clients of llama.cpp's server, vLLM and Ollama add to OpenAI's requests.

Many front ends send all of a server's settings with every request, most of them turned off.
"""

from typing import Annotated, Any, ClassVar

from tailrace.errors import InvalidRequestError
from tailrace.protocols.sampling import SamplingRequest, token_limit
from tailrace.protocols.schemas import Json, Schema, Unchecked, unsupported


class OllamaOptions(Schema):
    """Those that say how to load the model, which is loaded already. A prompt is never cut to `num_ctx`."""

    num_ctx: int | None = None
    num_batch: int | None = None
    num_gpu: int | None = None
    main_gpu: int | None = None
    num_thread: int | None = None
    use_mmap: bool | None = None


class OtherServersRequest(SamplingRequest, kw_only=True):
    synonyms: ClassVar[dict[str, str]] = SamplingRequest.synonyms | {
        "repeat_penalty": "repetition_penalty",
        "n_cmpl": "n",
    }
    token_limits: ClassVar[tuple[str, ...]] = ("max_tokens", "max_completion_tokens", "n_predict")

    # These are honoured.
    max_completion_tokens: Annotated[int | None, token_limit(0)] = None
    n_predict: Annotated[int | None, token_limit(0)] = None
    n_cmpl: Unchecked[int] = None
    repeat_penalty: Unchecked[float] = None
    grammar: Unchecked[str] = None
    json_schema: Unchecked[Json | str] = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    # These choose where and how the work is done, or ask for figures about it.
    options: OllamaOptions | None = None
    id_slot: int | None = None
    n_cache_reuse: int | None = None
    backend_sampling: bool | None = None
    guided_decoding_backend: str | None = None
    session_id: str | None = None
    stream_interval: int | None = None
    sse_ping_interval: float | None = None
    timings_per_token: bool | None = None
    return_progress: bool | None = None
    verbose: bool | None = None

    # These only tune a feature that is refused below, or context shifting, which we never do.
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    dynatemp_exponent: float | None = None
    xtc_threshold: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Any = None
    adaptive_decay: float | None = None
    n_keep: int | None = None
    n_discard: int | None = None
    routed_experts_prompt_start: int | None = None
    repeat_last_n: int | None = None
    """Our penalties look at the whole sequence, so with any of them this must be -1."""

    # These are llama.cpp's, and refused unless they are off.
    mirostat: Annotated[Any, unsupported(0)] = None
    typical_p: Annotated[Any, unsupported(1)] = None
    tfs_z: Annotated[Any, unsupported(1)] = None
    top_n_sigma: Annotated[Any, unsupported(-1, 0)] = None
    dynatemp_range: Annotated[Any, unsupported(0)] = None
    xtc_probability: Annotated[Any, unsupported(0)] = None
    dry_multiplier: Annotated[Any, unsupported(0)] = None
    adaptive_target: Annotated[Any, unsupported(-1)] = None
    min_keep: Annotated[Any, unsupported(0, 1)] = None
    samplers: Annotated[Any, unsupported()] = None
    n_probs: Annotated[Any, unsupported(0)] = None
    post_sampling_probs: Annotated[Any, unsupported(False)] = None
    n_indent: Annotated[Any, unsupported(0)] = None
    t_max_predict_ms: Annotated[Any, unsupported(-1, 0)] = None
    grammar_lazy: Annotated[Any, unsupported(False)] = None
    grammar_triggers: Annotated[Any, unsupported([])] = None
    preserved_tokens: Annotated[Any, unsupported([])] = None
    lora: Annotated[Any, unsupported([])] = None
    response_fields: Annotated[Any, unsupported([])] = None
    return_tokens: Annotated[Any, unsupported(False)] = None

    # These are vLLM's, likewise.
    truncation_side: Annotated[Any, unsupported("left")] = None
    logprob_token_ids: Annotated[Any, unsupported([])] = None
    logits_processors: Annotated[Any, unsupported([])] = None
    repetition_detection: Annotated[Any, unsupported()] = None
    watermarking: Annotated[Any, unsupported(False)] = None
    guided_whitespace_pattern: Annotated[Any, unsupported()] = None
    prompt_embeds: Annotated[Any, unsupported()] = None
    mm_processor_kwargs: Annotated[Any, unsupported({})] = None
    media_io_kwargs: Annotated[Any, unsupported({})] = None
    kv_transfer_params: Annotated[Any, unsupported({})] = None
    vllm_xargs: Annotated[Any, unsupported({})] = None
    return_prompt_text: Annotated[Any, unsupported(False)] = None
    return_token_offsets: Annotated[Any, unsupported(False)] = None

    # These are Ollama's, likewise.
    format: Annotated[Any, unsupported("")] = None
    truncate: Annotated[Any, unsupported(False)] = None
    shift: Annotated[Any, unsupported(False)] = None

    def __post_init__(self) -> None:
        if self.repeat_last_n not in (None, -1) and self._has_penalty():
            message = "Penalties cover the whole sequence here, so 'repeat_last_n' must be -1 or left out."
            raise InvalidRequestError(message, "repeat_last_n")

    def constraints(self) -> dict[str, Json]:
        found = super().constraints()
        if self.grammar not in (None, ""):  # Forms send an empty string to mean none.
            found["grammar"] = {"grammar": self.grammar}
        if self.json_schema is not None:
            found["json_schema"] = {"json": self.json_schema}
        return found

    def _has_penalty(self) -> bool:
        scales = any(each not in (None, 1) for each in (self.repeat_penalty, self.repetition_penalty))
        return scales or bool(self.presence_penalty or self.frequency_penalty)
