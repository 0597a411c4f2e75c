from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import DecoderSpec, Size, SmallSize, read_spec
from tailrace.layers.mlp import Moe, Routing, expert_modules, inner_cuts
from tailrace.layers.rope import Positive
from tailrace.layers.weights import Weights
from tailrace.ops import Experts, Gate

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Decoder):
    """Experts with a clamped gate, attention sinks, and a window in every other layer."""

    skipped_tensors = ()
    split_by = (*Decoder.split_by, "moe_expert")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        layers = range(config.value("num_hidden_layers", SmallSize))
        kinds = ["full_attention" if layer % 2 else "sliding_attention" for layer in layers]
        config = config.with_defaults(rms_norm_eps=1e-5, rope_theta=150000, layer_types=kinds)
        if not config.get("rope_scaling"):
            config = config.with_defaults(rope_parameters=_YARN)
        self.routing = Routing.read(config, experts=128, chosen=4)
        slope = config.value("swiglu_alpha", Positive, 1.702)
        limit = config.value("swiglu_limit", Positive, 7)
        self.gate = Gate(slope, limit=limit, shift=1)
        bias = config.value("attention_bias", bool, True)
        window = config.value("sliding_window", Size | None, 128)
        features = {"qkv_bias": bias, "output_bias": bias, "sinks": True, "window": window}
        super().__init__(
            weights, read_spec(config, max_positions=131072, kv_heads=8, head_dim=64, **features)
        )

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Moe:
        count, hidden, inner = self.routing.experts, spec.hidden_size, spec.intermediate_size
        router = weights.matrix({f"{module}.mlp.router": count}, hidden, bias=True, exact=True)
        if f"{module}.mlp.experts.0.up_proj.weight" in weights:  # As GGUF has them.
            experts = expert_modules(weights, f"{module}.mlp.experts", count, hidden, inner, bias=True)
            return Moe(weights, router, self.routing, experts._replace(gate=self.gate))
        first, second = f"{module}.mlp.experts.gate_up_proj", f"{module}.mlp.experts.down_proj"
        rows, columns = inner_cuts(weights, weights.shard.within_expert, inner, second)
        gate_up = weights.stacked(first, count, 2 * inner, hidden, gated=True, cut=rows)
        down = weights.stacked(second, count, hidden, inner, gated=False, cut=columns)
        return Moe(weights, router, self.routing, Experts(gate_up, down, self.gate))
