"""What Qwen's multimodal families add to `models.wrapper`: M-RoPE's keys, and the hybrids' checks."""

from typing import TYPE_CHECKING

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.layers.rope import rope_settings, without_rope_keys
from tailrace.models import wrapper
from tailrace.models.checks import (
    ComputeCapability,
    require_gpu_sizes,
    require_neutral,
    require_plain_decoder,
)

if TYPE_CHECKING:
    from tailrace.layers.decoder_spec import DecoderSpec
    from tailrace.layers.images import ImageInputs
    from tailrace.layers.weights import Weights

_IMAGE_TOKEN = 248056


def text_config(config: ModelConfig, default_section: tuple[int, int, int] = (11, 11, 10)) -> ModelConfig:
    """The language model's config, with M-RoPE's keys moved to the top."""
    text = wrapper.text_config(config)
    defaults = {"mrope_section": list(default_section), "mrope_interleaved": True}
    mrope = {key: rope_settings(text).get(key, default) for key, default in defaults.items()}
    return without_rope_keys(text, *mrope).overridden(**mrope)


def require_hybrid_decoder(text: ModelConfig, args: LlmArgs, compute_capability: ComputeCapability) -> None:
    require_plain_decoder(without_rope_keys(text, "partial_rotary_factor"))
    require_neutral(text, {"mrope_interleaved": (True,)})
    require_gpu_sizes(text.with_defaults(head_dim=256), args, compute_capability)


def hybrid_image_inputs(config: ModelConfig, weights: "Weights", spec: "DecoderSpec") -> "ImageInputs":
    section = text_config(config).value("mrope_section", tuple[int, int, int])
    return wrapper.image_inputs(config, weights, spec, _IMAGE_TOKEN, mrope_section=section)
