import numpy as np

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.attention import Attention
from tailrace.layers.decoder import Decoder, Mixer, Mlp
from tailrace.layers.decoder_spec import DecoderSpec, SmallSize, read_spec
from tailrace.layers.deepseek_moe import SigmoidRouting
from tailrace.layers.mlp import Moe
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


class NormOverHeads:
    """One RMSNorm over all heads of the queries, or of the keys. Each rank gathers them, and keeps its own.

    Replicated KV heads are gathered equally often, which leaves their mean square as it is.
    """

    def __init__(self, weights: Weights, module: str, spec: DecoderSpec, heads: int, own: range) -> None:
        self.ranks, self.epsilon = weights.shard.tensor, spec.epsilon
        by_head = weights.values(f"{module}.weight", heads * spec.head_dim).reshape(heads, -1)
        self.weight = weights.constant(np.tile(by_head[own.start : own.stop].ravel(), self.ranks.ranks))
        self.parts = self.ranks.parts(self.ranks.ranks * len(own) * spec.head_dim, "channels")

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        whole = ops.rms_norm(self.ranks.join(ops, x, self.parts), self.weight, self.epsilon)
        return ops.split(whole, list(map(len, self.parts)))[self.ranks.own]


class MiniMaxM2(Decoder):
    """Mixtral's layout, with sigmoid routing, partial RoPE, and norms on the queries and keys."""

    skipped_tensors = ()
    split_by = (*Decoder.split_by, "moe_expert")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        config = config.with_defaults(rope_theta=5e6, head_dim=128)
        # The family has no such keys, so transformers ignores them.
        fixed = config.overridden(n_group=1, topk_group=1, routed_scaling_factor=1.0, norm_topk_prob=True)
        self.routing = SigmoidRouting(fixed, experts=256, chosen=8)
        head_dim = config.value("head_dim", SmallSize)
        rotated = config.value("rotary_dim", SmallSize | None, None) or head_dim
        if rotated > head_dim:
            raise CheckpointError(f"rotary_dim ({rotated}) is above head_dim ({head_dim}).")
        spec = read_spec(config, max_positions=196608, kv_heads=8, rotated_share=rotated / head_dim)
        super().__init__(weights, spec)

    def make_attention(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mixer:
        module, counts = f"{module}.self_attn", (spec.heads, spec.kv_heads)
        norms = [
            NormOverHeads(weights, f"{module}.{name}_norm", spec, heads, own)
            for name, heads, own in zip("qk", counts, weights.shard.heads(*counts), strict=True)
        ]
        return Attention(weights, module, spec, layer, norms)

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mlp:
        # The first name is the published one, and the second is transformers' own.
        module += ".block_sparse_moe" if f"{module}.mlp.gate.weight" not in weights else ".mlp"
        routing, sizes = self.routing.of_layer(weights, module), (spec.hidden_size, spec.intermediate_size)
        return Moe.of_modules(weights, module, routing, *sizes, ("w1", "w3", "w2"))
