"""The decoder of Qwen3-Next and its successors, which mixes linear attention and gated attention."""

from dataclasses import replace

from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder, Mixer, Mlp, MtpModule, require_layer
from tailrace.layers.decoder_spec import DecoderSpec, Size, read_spec
from tailrace.layers.delta_net import DeltaNet, read_linear_layers
from tailrace.layers.mlp import GatedMlp, Moe, Routing, SharedExpertMoe
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


def read_hybrid_spec(
    config: ModelConfig, *, kv_heads: int, rotated_share: float, prefix: str = "model"
) -> DecoderSpec:
    """With the family's defaults. A model whose layers all have experts needs no `intermediate_size`."""
    bias = config.value("attention_bias", bool, False)
    return read_spec(
        config.overridden(layer_types=None).with_defaults(intermediate_size=12288),
        max_positions=32768,
        kv_heads=kv_heads,
        head_dim=256,
        rotated_share=rotated_share,
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        gated_attention=True,
        norm_offset=1,
        prefix=prefix,
    )


def shared_expert_moe(weights: Weights, module: str, config: ModelConfig, routing: Routing) -> Mlp:
    hidden = config.value("hidden_size", Size)
    inner, shared = (
        config.value(f"{kind}_intermediate_size", Size, 512) for kind in ("moe", "shared_expert")
    )
    return SharedExpertMoe(
        Moe.of_modules(weights, module, routing, hidden, inner),
        GatedMlp(weights, f"{module}.shared_expert", hidden, shared, bias=False),
        weights.matrix({f"{module}.shared_expert_gate": 1}, hidden, exact=True),
    )


class HybridDecoder(Decoder):
    """Most layers have a Gated DeltaNet, and the others gated attention."""

    skipped_tensors: tuple[str, ...] = ("mtp.*",)
    has_fused_projections = False

    def __init__(self, config: ModelConfig, weights: Weights, spec: DecoderSpec) -> None:
        self.config, self.spec = config, spec
        self.is_linear = read_linear_layers(config, spec.layers)
        super().__init__(weights, spec)

    def make_attention(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mixer:
        if layer < len(self.is_linear) and self.is_linear[layer]:
            module = f"{module}.linear_attn"
            return DeltaNet(weights, module, spec, self.config, is_fused=self.has_fused_projections)
        return super().make_attention(weights, spec, module, layer)

    def mtp_module(self, weights: Weights) -> MtpModule:
        require_layer(weights, "mtp.fc")
        spec, hidden = replace(self.spec, windows=(*self.spec.windows, None)), self.hidden_size
        next_norm, state_norm, last_norm = (
            spec.norm(weights, f"mtp.{name}")
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        join = weights.matrix({"mtp.fc": hidden}, 2 * hidden)
        place = weights, spec, "mtp.layers.0"
        layer = self.layer_class(
            *place, self.make_attention(*place, spec.layers), self.make_mlp(*place, spec.layers)
        )

        def predict(ops: Ops, states: Tensor, following: Tensor) -> Tensor:
            x = ops.linear(ops.concatenate(next_norm(ops, following), state_norm(ops, states)), join)
            return last_norm(ops, layer(ops, x, ops.rotary_angles(self.frequencies, self.rotary_scale)))

        return MtpModule(hidden, self.forward, self.logits, predict, self.logits)
