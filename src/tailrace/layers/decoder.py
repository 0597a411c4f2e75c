"""The pre-norm decoder that Llama and its relatives share."""

from collections.abc import Callable

from tailrace.layers.attention import Attention
from tailrace.layers.decoder_spec import DecoderSpec
from tailrace.layers.mlp import GatedMlp
from tailrace.layers.tables import Tables
from tailrace.layers.weights import Weights
from tailrace.ops import CacheShape, Ops, Tensor

Mlp = Callable[[Ops, Tensor], Tensor]
Mixer = Callable[[Ops, Tensor, Tensor], Tensor]
"""What joins tokens, given the rotary angles too."""


class DecoderLayer:
    def __init__(self, weights: Weights, spec: DecoderSpec, module: str, attention: Mixer, mlp: Mlp) -> None:
        self.attention_norm = spec.norm(weights, f"{module}.input_layernorm")
        self.mlp_norm = spec.norm(weights, f"{module}.post_attention_layernorm")
        self.attention, self.mlp = attention, mlp

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        x = ops.add(x, self.attention(ops, self.attention_norm(ops, x), angles))
        return ops.add(x, self.mlp(ops, self.mlp_norm(ops, x)))


class Decoder:
    layer_class = DecoderLayer
    split_by: tuple[str, ...] = ("tensor", "pipeline")
    """The `<name>_parallel_size` options that it takes."""

    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.hidden_size
        self.default_context = spec.max_positions
        self.longest_context = max(spec.max_positions, spec.rotary.reach)
        heads, kv_heads = map(len, weights.shard.heads(spec.heads, spec.kv_heads))
        self.cache_shape = CacheShape(spec.layers, kv_heads, spec.head_dim)
        self.query_width = heads * spec.head_dim

        self.frequencies = weights.constant(spec.rotary.frequencies)
        self.rotary_scale = spec.rotary.scale

        def build(layer: int) -> Mixer:
            place = weights, spec, f"model.layers.{layer}"
            parts = self.make_attention(*place, layer), self.make_mlp(*place, layer)
            return self.layer_class(*place, *parts)

        if weights.shard.stage_count == 1:
            self.layers = [build(layer) for layer in range(spec.layers)]
        else:
            from tailrace.layers.stages import staged

            self.layers = staged(weights, "model.layers", spec.layers, build)
        self.norm = spec.norm(weights, "model.norm")
        self.tables = Tables(weights, spec)

    def make_attention(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mixer:
        return Attention(weights, f"{module}.self_attn", spec, layer)

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mlp:
        return GatedMlp(
            weights, f"{module}.mlp", spec.hidden_size, spec.intermediate_size, bias=spec.mlp_bias
        )

    def embed(self, ops: Ops) -> Tensor:
        return self.tables.embed(ops)

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        angles = ops.rotary_angles(self.frequencies, self.rotary_scale)
        for layer in self.layers:
            x = layer(ops, x, angles)
        return self.norm(ops, x)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self.tables.logits(ops, hidden)
