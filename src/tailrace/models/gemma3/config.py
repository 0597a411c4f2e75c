"""Gemma 3 has one RoPE for its windowed layers and another for the rest."""

from typing import Any

from tailrace.checkpoint import ModelConfig


def with_rope_of(config: ModelConfig, layer_type: str) -> ModelConfig:
    rope = config.value("rope_parameters", dict[str, dict[str, Any] | None] | None, None) or {}
    if layer_type == "sliding_attention":
        older = {"rope_theta": config.get("rope_local_base_freq", 1e4)}
    else:
        scaling = config.value("rope_scaling", dict[str, Any] | None, None) or {}
        older = {"rope_theta": config.get("rope_theta", 1e6), **scaling}
    changes = {"rope_parameters": older | (rope.get(layer_type) or {}), "rope_scaling": None}
    return ModelConfig({**config, **changes}, config.origin)
