from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder, Mlp
from tailrace.layers.decoder_spec import DecoderSpec, Size, read_optional_window, read_spec
from tailrace.layers.mlp import Moe, Routing
from tailrace.layers.weights import Weights


class Qwen3Moe(Decoder):
    """Qwen3 with experts, in all layers or in some."""

    skipped_tensors = ()
    split_by = (*Decoder.split_by, "moe_expert")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.routing = Routing.read(config, 128, 8, renormalizes=config.value("norm_topk_prob", bool, False))
        self.expert_size = config.value("moe_intermediate_size", Size, 768)
        self.sparse_step = config.value("decoder_sparse_step", Size, 1)
        self.dense_layers = config.value("mlp_only_layers", list[int] | None, None) or []
        bias, window = config.value("attention_bias", bool, False), read_optional_window(config).get("window")
        features = {"head_norms": True, "qkv_bias": bias, "output_bias": bias, "window": window}
        super().__init__(weights, read_spec(config, max_positions=32768, kv_heads=4, **features))

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mlp:
        if layer in self.dense_layers or (layer + 1) % self.sparse_step:
            return super().make_mlp(weights, spec, module, layer)
        return Moe.of_modules(weights, f"{module}.mlp", self.routing, spec.hidden_size, self.expert_size)
