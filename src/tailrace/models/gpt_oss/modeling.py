from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import DecoderSpec, Size, SmallSize, read_spec
from tailrace.layers.mlp import GatedMlp
from tailrace.layers.moe import Moe, Routing
from tailrace.layers.rope import Positive
from tailrace.layers.weights import Weights
from tailrace.ops import Experts, Gate

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Decoder):
    """Experts with a clamped gate, attention sinks, and a window in every other layer."""

    skipped_tensors = ()

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        layers = range(config.value("num_hidden_layers", SmallSize))
        kinds = ["full_attention" if layer % 2 else "sliding_attention" for layer in layers]
        config = config.with_defaults(rms_norm_eps=1e-5, rope_theta=150000, layer_types=kinds)
        if not config.get("rope_scaling"):
            config = config.with_defaults(rope_parameters=_YARN)
        self.routing = Routing.read(config, experts=128, chosen=4)
        slope, limit = (
            config.value("swiglu_alpha", Positive, 1.702),
            config.value("swiglu_limit", Positive, 7),
        )
        self.gate = Gate(slope, limit=limit, shift=1)
        bias, window = (
            config.value("attention_bias", bool, True),
            config.value("sliding_window", Size | None, 128),
        )
        features = {"qkv_bias": bias, "output_bias": bias, "sinks": True, "window": window}
        super().__init__(
            weights, read_spec(config, max_positions=131072, kv_heads=8, head_dim=64, **features)
        )

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Moe:
        count, hidden, inner = self.routing.experts, spec.hidden_size, spec.intermediate_size
        router = weights.matrix({f"{module}.mlp.router": count}, hidden, bias=True, exact=True)
        if f"{module}.mlp.experts.0.up_proj.weight" in weights:  # As GGUF has them.
            mlps = [
                GatedMlp(weights, f"{module}.mlp.experts.{i}", hidden, inner, bias=True) for i in range(count)
            ]
            experts = Experts([each.gate_up for each in mlps], [each.down for each in mlps], self.gate)
            return Moe(router, self.routing, experts)
        gate_up = weights.stacked(f"{module}.mlp.experts.gate_up_proj", count, 2 * inner, hidden, gated=True)
        down = weights.stacked(f"{module}.mlp.experts.down_proj", count, hidden, inner, gated=False)
        return Moe(router, self.routing, Experts(gate_up, down, self.gate))
