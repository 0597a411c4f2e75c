"""The pre-norm decoder that Llama and its relatives share."""

from collections.abc import Callable

from tailrace.layers.attention import Attention
from tailrace.layers.decoder_spec import DecoderSpec
from tailrace.layers.mlp import GatedMlp
from tailrace.layers.weights import Weights
from tailrace.ops import CacheShape, Matrix, Ops, Tensor

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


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


def read_tables(weights: Weights, spec: DecoderSpec, embedding: str = EMBEDDING) -> tuple[Matrix, Matrix]:
    """The embedding and the head. A tied checkpoint may hold either, or both; then each is used as it is."""
    names = [embedding, HEAD]
    if spec.tied_head:
        names = [name for name in names if f"{name}.weight" in weights] or [embedding]
    tables = [weights.matrix({name: spec.vocab_size}, spec.hidden_size) for name in names]
    return tables[0], tables[-1]


class Decoder:
    layer_class = DecoderLayer

    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.hidden_size
        self.default_context = spec.max_positions
        self.longest_context = max(spec.max_positions, spec.rotary.reach)
        self.cache_shape = CacheShape(spec.layers, spec.kv_heads, spec.head_dim)
        self.query_width = spec.heads * spec.head_dim

        self.frequencies = weights.constant(spec.rotary.frequencies)
        self.rotary_scale = spec.rotary.scale
        self.layers = []
        for layer in range(spec.layers):
            place = weights, spec, f"model.layers.{layer}"
            parts = self.make_attention(*place, layer), self.make_mlp(*place, layer)
            self.layers.append(self.layer_class(*place, *parts))
        self.norm = spec.norm(weights, "model.norm")
        self.embedding, self.head = read_tables(weights, spec)

    def make_attention(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mixer:
        return Attention(weights, f"{module}.self_attn", spec, layer)

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mlp:
        return GatedMlp(
            weights, f"{module}.mlp", spec.hidden_size, spec.intermediate_size, bias=spec.mlp_bias
        )

    def embed(self, ops: Ops) -> Tensor:
        return ops.embedding(self.embedding)

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        angles = ops.rotary_angles(self.frequencies, self.rotary_scale)
        for layer in self.layers:
            x = layer(ops, x, angles)
        return self.norm(ops, x)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.head)
