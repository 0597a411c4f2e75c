from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import DecoderSpec, Size, read_spec
from tailrace.layers.mlp import Moe, Routing
from tailrace.layers.weights import Weights


class Mixtral(Decoder):
    """Mistral with experts."""

    skipped_tensors = ()
    split_by = (*Decoder.split_by, "moe_expert")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        config = config.with_defaults(rms_norm_eps=1e-5, rope_theta=1e6)
        self.routing = Routing.read(config, experts=8, chosen=2)
        window = config.value("sliding_window", Size | None, None)
        super().__init__(weights, read_spec(config, max_positions=131072, kv_heads=8, window=window))

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Moe:
        sizes = spec.hidden_size, spec.intermediate_size
        return Moe.of_modules(weights, f"{module}.block_sparse_moe", self.routing, *sizes, ("w1", "w3", "w2"))
