"""The multimodal wrapper of Qwen3.5 and Qwen4: where its language model is, and how images enter it."""

from typing import Any

import numpy as np

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.layers.decoder_spec import DecoderSpec
from tailrace.layers.rope import rope_settings, without_rope_keys
from tailrace.layers.weights import Weights
from tailrace.models.checks import (
    ComputeCapability,
    require_gpu_sizes,
    require_neutral,
    require_plain_decoder,
)
from tailrace.models.target import IMAGE_COLUMNS
from tailrace.ops import Ops, Tensor

_MROPE_DEFAULTS = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}


def text_config(config: ModelConfig) -> ModelConfig:
    """The language model's config, from a wrapper's or a text-only one. M-RoPE's keys move to the top."""
    text = ModelConfig(config.value("text_config", dict[str, Any], dict(config)), config.origin)
    mrope = {key: rope_settings(text).get(key, default) for key, default in _MROPE_DEFAULTS.items()}
    outer = ("architectures", "tie_word_embeddings", "dtype", "quantization_config")
    kept = {key: config[key] for key in outer if config.get(key) is not None}
    return without_rope_keys(text, *mrope).overridden(**mrope, **kept)


def require_hybrid_decoder(text: ModelConfig, args: LlmArgs, compute_capability: ComputeCapability) -> None:
    require_plain_decoder(without_rope_keys(text, "partial_rotary_factor"))
    require_neutral(text, {"mrope_interleaved": (True,)})
    require_gpu_sizes(text.with_defaults(head_dim=256), args, compute_capability)


def text_prefix(config: ModelConfig, weights: Weights) -> str:
    """transformers loads the language model from under either prefix, whichever kind its config is."""
    wrapped, plain = "model.language_model", "model"
    found = (each for each in (wrapped, plain) if f"{each}.embed_tokens.weight" in weights)
    return next(found, wrapped if "text_config" in config else plain)


def find_vision_tower(config: ModelConfig) -> str | None:
    return "model.visual" if "vision_config" in config and not config.get("language_model_only") else None


class ImageInputs:
    def __init__(self, weights: Weights, spec: DecoderSpec, text: ModelConfig) -> None:
        self.widths = [spec.hidden_size, *IMAGE_COLUMNS]
        self.rotary = weights.constant(spec.rotary.frequencies), spec.rotary.scale
        # Interleaved M-RoPE: frequencies cycle through time, height and width, and the rest go to time.
        sections = text.value("mrope_section", tuple[int, int, int])
        axes = [i % 3 * (i < 3 * sections[i % 3]) for i in range(len(spec.rotary.frequencies))]
        self.axes = weights.constant(np.array(axes, np.float32))

    def __call__(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings with the images' features laid over them, and RoPE's angles."""
        features, is_image, shifts = ops.split(ops.given(sum(self.widths)), self.widths)
        return ops.overlay(x, features, is_image), ops.rotary_angles(*self.rotary, shifts, self.axes)
