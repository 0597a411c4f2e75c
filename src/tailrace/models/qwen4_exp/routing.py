from typing import Any

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import (
    ComputeCapability,
    require_float_cache,
    require_gpu_sizes,
    require_neutral,
    require_plain_decoder,
)
from tailrace.models.registry import routes

_MROPE_KEYS = ("mrope_section", "mrope_interleaved", "partial_rotary_factor")


def text_config(config: ModelConfig) -> ModelConfig:
    """RoPE's share and sections move to `rotated_share` and `mrope_section`."""
    text = ModelConfig(config.value("text_config", dict[str, Any], dict(config)), config.origin)
    group = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    rope = text.value(group, dict[str, Any] | None, None) or {}
    return text.overridden(
        **{group: {key: value for key, value in rope.items() if key not in _MROPE_KEYS}},
        architectures=[config.architecture],
        rotated_share=rope.get("partial_rotary_factor") or text.get("partial_rotary_factor") or 1,
        partial_rotary_factor=None,
        mrope_section=rope.get("mrope_section", [11, 11, 10]),
        mrope_interleaved=rope.get("mrope_interleaved", True),
        tie_word_embeddings=config.get("tie_word_embeddings", False),
    )


@routes("Qwen4ExpForConditionalGeneration", "Qwen4ExpForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    text = text_config(model_config)
    require_plain_decoder(text)
    neutral = {"attention_bias": (False,), "indexer_kv_heads": (1,), "mrope_interleaved": (True,)}
    require_neutral(text, {**neutral, "output_gate_type": (None, "silu", "sigmoid")})
    require_float_cache(model_config, llm_args)
    require_gpu_sizes(text, llm_args, compute_capability)
    from tailrace.models.qwen4_exp.modeling import Qwen4Exp

    return Qwen4Exp
