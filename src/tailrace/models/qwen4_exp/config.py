"""The language model's part of the config, in the terms of the shared layers."""

from typing import Any

from tailrace.checkpoint import ModelConfig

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
