from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Mlp
from tailrace.layers.decoder_spec import DecoderSpec, Size
from tailrace.layers.hybrid import HybridDecoder, read_hybrid_spec, shared_expert_moe
from tailrace.layers.mlp import Routing
from tailrace.layers.weights import Weights


class Qwen3Next(HybridDecoder):
    split_by = (*HybridDecoder.split_by, "moe_expert")
    has_fused_projections = True

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.routing = Routing.read(config, 512, 10, config.value("norm_topk_prob", bool, True))
        self.sparse_step = config.value("decoder_sparse_step", Size, 1)
        self.dense_layers = config.value("mlp_only_layers", list[int] | None, None) or []
        config = config.with_defaults(intermediate_size=5632)
        super().__init__(config, weights, read_hybrid_spec(config, kv_heads=2, rotated_share=0.25))

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mlp:
        if layer in self.dense_layers or (layer + 1) % self.sparse_step:
            return super().make_mlp(weights, spec, module, layer)
        return shared_expert_moe(weights, f"{module}.mlp", self.config, self.routing)
