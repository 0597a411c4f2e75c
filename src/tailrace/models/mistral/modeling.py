from typing import Annotated

from msgspec import Meta

from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import DecoderSpec, Size, read_spec
from tailrace.layers.rope import rope_settings
from tailrace.layers.weights import Weights
from tailrace.models.mistral.routing import without_query_scaling
from tailrace.models.wrapper import TOWER_TENSORS, TextModules, image_inputs, text_config, text_modules

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class Mistral(Decoder):
    """Llama with a sliding window, alone or beside a vision tower."""

    skipped_tensors = ("*.rotary_emb.inv_freq", *TOWER_TENSORS)

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        spec = self.read_spec(text_config(config), text_modules(config, weights))
        super().__init__(weights, spec)
        self.images = image_inputs(config, weights, spec, 10)

    def read_spec(self, text: ModelConfig, modules: TextModules) -> DecoderSpec:
        window = text.value("sliding_window", Size | None, 4096)
        return read_spec(text, max_positions=131072, kv_heads=8, window=window, **modules)


class Ministral3(Mistral):
    """Its queries grow with their position, once that is past the context of its first training."""

    def read_spec(self, text: ModelConfig, modules: TextModules) -> DecoderSpec:
        if not rope_settings(text):
            text = text.overridden(rope_parameters=_MINISTRAL3_ROPE)
        rope, query_scaling = rope_settings(text), None
        if beta := rope.value("llama_4_scaling_beta", Annotated[float, Meta(ge=0, le=100)] | None, None):
            query_scaling = beta, rope.value("original_max_position_embeddings", Size)
        return read_spec(
            without_query_scaling(text).overridden(layer_types=None).with_defaults(rms_norm_eps=1e-5),
            max_positions=262144,
            kv_heads=8,
            head_dim=128,
            window=text.value("sliding_window", Size | None, None),
            query_scaling=query_scaling,
            **modules,
        )
