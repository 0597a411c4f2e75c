"""Multi-head latent attention (MLA), and the decoder that DeepSeek-V3 built on it."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tailrace.checkpoint import ModelConfig, TensorRef
from tailrace.checkpoint.pieces import transposed
from tailrace.layers.decoder import Mixer
from tailrace.layers.decoder_spec import DecoderSpec, Size, SmallSize, read_spec
from tailrace.layers.deepseek_moe import DeepseekMoeDecoder
from tailrace.layers.norm import RmsNorm
from tailrace.layers.rope import Yarn, read_scaling
from tailrace.layers.shard import scaled
from tailrace.layers.weights import UNCUT, Cut, Weights
from tailrace.ops import Matrix, Ops, RowLayout, Tensor

EPSILON = 1e-6
"""Of the two latents' norms, whatever the config has for the others."""

Choose: TypeAlias = Callable[[Ops, Tensor, Tensor, Tensor], Tensor]
"""The positions to attend to, from the layer's input, the queries' latent and the angles."""


class MlaShape(NamedTuple):
    query_rank: int | None
    rank: int
    plain_dim: int
    """Of a query or key. The spec's `head_dim` more are rotated."""
    value_dim: int
    in_pairs: bool


class MlaAttention:
    """Keys and values are never expanded. Queries are moved into the latent's space, and results out.

    Ranks share out the heads, and each caches the whole row.
    """

    def __init__(
        self,
        weights: Weights,
        module: str,
        spec: DecoderSpec,
        shape: MlaShape,
        choose: Choose | None = None,
    ) -> None:
        self.owner, self.shape, self.choose = module, shape, choose
        self.scale = spec.attention_scale or (shape.plain_dim + spec.head_dim) ** -0.5
        self.layout = RowLayout(1, shape.rank + spec.head_dim, 0, shape.rank)
        query_width = spec.heads * (shape.plain_dim + spec.head_dim)
        self.ranks, (own, _) = weights.shard.tensor, weights.shard.heads(spec.heads, 1)
        queries = scaled(own, shape.plain_dim + spec.head_dim)
        self.widths = [shape.query_rank or len(queries), shape.rank, spec.head_dim]
        modules = {
            f"{module}.{'q_a_proj' if shape.query_rank else 'q_proj'}": shape.query_rank or query_width,
            f"{module}.kv_a_proj_with_mqa": self.layout.key_width,
        }
        cut = (
            UNCUT
            if shape.query_rank
            else Cut([queries, scaled(range(self.layout.key_width), plus=query_width)])
        )
        self.down = weights.matrix(modules, spec.hidden_size, bias=spec.qkv_bias, cut=cut)
        if shape.query_rank:
            self.query_norm = RmsNorm(weights, f"{module}.q_a_layernorm", shape.query_rank, EPSILON)
            self.query_up = weights.matrix(
                {f"{module}.q_b_proj": query_width}, shape.query_rank, cut=Cut([queries])
            )
        self.norm = RmsNorm(weights, f"{module}.kv_a_layernorm", shape.rank, EPSILON)
        self.into_latent, self.out_of_latent = _heads(weights, module, spec.heads, own, shape)
        self.output = weights.matrix(
            {f"{module}.o_proj": spec.hidden_size},
            spec.heads * shape.value_dim,
            bias=spec.output_bias,
            cut=Cut(columns=scaled(own, shape.value_dim)),
        )

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        shape, chosen = self.shape, None
        q, latent, rotated = ops.split(ops.linear(x, self.down), self.widths)
        if shape.query_rank:
            q = self.query_norm(ops, q)
            chosen = self.choose(ops, x, q, angles) if self.choose else None
            q = ops.linear(q, self.query_up)
        q, row = (
            ops.rope(each, angles, self.layout.key_width, shape.rank, shape.in_pairs)
            for each in (
                ops.head_linear(q, self.into_latent),
                ops.concatenate(self.norm(ops, latent), rotated),
            )
        )
        attended = ops.row_attention(q, row, self.layout, self.owner, self.scale, chosen)
        return self.ranks.sum(ops, ops.linear(ops.head_linear(attended, self.out_of_latent), self.output))


def _heads(
    weights: Weights, module: str, heads: int, own: range, shape: MlaShape
) -> tuple[list[Matrix], list[Matrix]]:
    plain, size = shape.plain_dim, shape.plain_dim + shape.value_dim
    if f"{module}.k_b_proj.weight" in weights:  # GGUF has them apart, and the keys' already transposed.
        sizes = {"k": (shape.rank, plain), "v": (shape.value_dim, shape.rank)}
        keys, values = (
            _cut(weights.tensor(f"{module}.{name}_b_proj.weight", heads * rows, inputs), rows)
            for name, (rows, inputs) in sizes.items()
        )
    else:
        both = _cut(weights.tensor(f"{module}.kv_b_proj.weight", heads * size, shape.rank), size)
        keys = [transposed(head.rows(0, plain)) for head in both]
        values = [head.rows(plain, size) for head in both]
    into_latent = [weights.matrix_of([keys[head]]) for head in own]
    return into_latent, [weights.matrix_of([values[head]]) for head in own]


def _cut(matrix: TensorRef, rows: int) -> list[TensorRef]:
    return [matrix.rows(start, start + rows) for start in range(0, matrix.shape[0], rows)]


class MlaDecoder(DeepseekMoeDecoder):
    """A family first gives the config its defaults for the keys that have none here."""

    def __init__(self, config: ModelConfig, weights: Weights, query_rank: int | None, in_pairs: bool) -> None:
        config = config.with_defaults(
            first_k_dense_replace=3, moe_intermediate_size=2048, routed_scaling_factor=2.5
        )
        rotated = config.value("qk_rope_head_dim", SmallSize, 64)
        plain = config.value("qk_nope_head_dim", SmallSize)
        self.shape = MlaShape(
            query_rank,
            config.value("kv_lora_rank", SmallSize, 512),
            plain,
            config.value("v_head_dim", SmallSize),
            in_pairs,
        )
        context = config.value("max_position_embeddings", Size)
        bias = config.value("attention_bias", bool, False)
        scale, scaling = (plain + rotated) ** -0.5, read_scaling(config, context)
        if isinstance(scaling, Yarn):
            scale *= (1 + 0.1 * scaling.mscale_all_dim * math.log(max(scaling.factor, 1))) ** 2
        config = config.overridden(head_dim=rotated, num_key_value_heads=1, layer_types=None)
        spec = read_spec(
            config, max_positions=context, attention_scale=scale, qkv_bias=bias, output_bias=bias
        )
        super().__init__(config, weights, spec, experts=256)

    def make_attention(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mixer:
        return MlaAttention(weights, f"{module}.self_attn", spec, self.shape)
