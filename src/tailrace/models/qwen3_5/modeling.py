from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Mlp
from tailrace.layers.decoder_spec import DecoderSpec
from tailrace.layers.hybrid import HybridDecoder, read_hybrid_spec, shared_expert_moe
from tailrace.layers.mlp import Routing
from tailrace.layers.weights import Weights
from tailrace.models.qwen_wrapper import hybrid_image_inputs, text_config
from tailrace.models.wrapper import TOWER_TENSORS, text_modules


class Qwen3_5(HybridDecoder):
    """Qwen3-Next's hybrid with dense MLPs, in a multimodal wrapper or alone."""

    skipped_tensors = (*HybridDecoder.skipped_tensors, *TOWER_TENSORS)
    default_kv_heads = 4

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        text, prefix = text_config(config), text_modules(config, weights)["prefix"]
        spec = read_hybrid_spec(text, kv_heads=self.default_kv_heads, rotated_share=0.25, prefix=prefix)
        super().__init__(text, weights, spec)
        self.images = hybrid_image_inputs(config, weights, spec)


class Qwen3_5Moe(Qwen3_5):
    split_by = (*Qwen3_5.split_by, "moe_expert")
    default_kv_heads = 2

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mlp:
        return shared_expert_moe(weights, f"{module}.mlp", self.config, Routing.read(self.config, 256, 8))
