from typing import Any, ClassVar

from tailrace.checkpoint import ModelConfig, Settings
from tailrace.layers.decoder import Decoder, Mlp
from tailrace.layers.decoder_spec import DecoderSpec, Size, read_spec
from tailrace.layers.mlp import Moe, Routing
from tailrace.layers.weights import Weights
from tailrace.models.qwen_wrapper import text_config
from tailrace.models.wrapper import TOWER_TENSORS, image_inputs, text_modules


class Qwen3VL(Decoder):
    """Qwen3 with M-RoPE, and with DeepStack: features from within the tower join its first layers' output."""

    skipped_tensors = TOWER_TENSORS
    default_heads: ClassVar[dict[str, Any]] = {"kv_heads": 32, "head_dim": 128}

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = text = text_config(config, (24, 20, 20)).with_defaults(rope_theta=5e5)
        bias = text.value("attention_bias", bool, False)
        spec = read_spec(
            text.overridden(layer_types=None),
            max_positions=128000,
            head_norms=True,
            qkv_bias=bias,
            output_bias=bias,
            **self.default_heads,
            **text_modules(config, weights),
        )
        super().__init__(weights, spec)
        vision = config.value("vision_config", dict[str, Any] | None, None) or {}
        taps = Settings(vision, config.origin).value("deepstack_visual_indexes", list[int], [8, 16, 24])
        section = text.value("mrope_section", tuple[int, int, int])
        self.images = image_inputs(
            config, weights, spec, 151655, deepstack_layers=len(taps), mrope_section=section
        )


class Qwen3VLMoe(Qwen3VL):
    split_by = (*Decoder.split_by, "moe_expert")
    default_heads: ClassVar[dict[str, Any]] = {"kv_heads": 16}

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mlp:
        config = self.config
        dense_layers = config.value("mlp_only_layers", list[int] | None, None) or []
        if layer in dense_layers or (layer + 1) % config.value("decoder_sparse_step", Size, 1):
            return super().make_mlp(weights, spec, module, layer)
        # transformers renormalizes the chosen experts' weights, whatever `norm_topk_prob` says.
        routing, inner = Routing.read(config, 60, 4), config.value("moe_intermediate_size", Size, 1408)
        return Moe.of_modules(weights, f"{module}.mlp", routing, spec.hidden_size, inner)
