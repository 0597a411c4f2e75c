"""What multimodal checkpoints share: a language model beside a vision tower, each with its own config."""

from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from msgspec import Meta

from tailrace.checkpoint import ModelConfig

if TYPE_CHECKING:  # Routes import this module before a target is chosen, so it must stay cheap.
    from tailrace.layers.decoder_spec import DecoderSpec
    from tailrace.layers.images import ImageInputs
    from tailrace.layers.weights import Weights

_TOWERS = "visual", "vision_tower", "vision_embedder", "embed_vision", "multi_modal_projector", "mm_projector"
TOWER_TENSORS = tuple(f"{outer}{name}.*" for name in _TOWERS for outer in ("", "model."))
"""Patterns for the tensors of every family's vision tower and projector."""

# transformers' names in memory, the published ones of LLaVA's descendants, and a text-only model's.
_WRAPPED, _LLAVA, _PLAIN = "model.language_model", "language_model.model", "model"
_OUTER_KEYS = ("architectures", "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")


class TextModules(TypedDict):
    """Keywords of `read_spec`."""

    prefix: str
    head: str


def text_config(config: ModelConfig) -> ModelConfig:
    """The language model's config, from a wrapper's or a text-only one."""
    text = config.value("text_config", dict[str, Any] | None, dict(config)) or {}
    outer = {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
    return ModelConfig(text | outer, config.origin)


def text_modules(config: ModelConfig, weights: "Weights") -> TextModules:
    """transformers loads the language model from under any of the prefixes, whichever kind its config is."""
    found = (each for each in (_WRAPPED, _LLAVA, _PLAIN) if f"{each}.embed_tokens.weight" in weights)
    prefix = next(found, _WRAPPED if "text_config" in config else _PLAIN)
    return {"prefix": prefix, "head": "language_model.lm_head" if prefix == _LLAVA else "lm_head"}


def has_vision_tower(config: ModelConfig) -> bool:
    return config.get("vision_config") is not None and not config.get("language_model_only")


def image_inputs(
    config: ModelConfig,
    weights: "Weights",
    spec: "DecoderSpec",
    default_token: int,
    *,
    deepstack_layers: int = 0,
    mrope_section: tuple[int, int, int] | None = None,
) -> "ImageInputs":
    """`config` is the wrapper's, and `default_token` the family's placeholder."""
    from tailrace.layers.images import ImageInputs, interleaved_axes

    if not has_vision_tower(config):
        return ImageInputs()
    key = "image_token_id" if "image_token_id" in config else "image_token_index"
    token = config.value(key, Annotated[int, Meta(ge=0)] | None, default_token)
    axes = interleaved_axes(weights, mrope_section, len(spec.rotary.frequencies)) if mrope_section else None
    return ImageInputs(token, spec.hidden_size, deepstack_layers, axes)
