"""The pre-norm decoder that Llama and its relatives share."""

from collections.abc import Callable

from tailrace.layers.attention import Attention
from tailrace.layers.decoder_spec import DecoderSpec
from tailrace.layers.mlp import GatedMlp
from tailrace.layers.weights import Weights
from tailrace.ops import CacheShape, Ops, Tensor

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


Mlp = Callable[[Ops, Tensor], Tensor]
MakeMlp = Callable[[Weights, DecoderSpec, str, int], Mlp]


class DecoderLayer:
    def __init__(
        self, weights: Weights, spec: DecoderSpec, module: str, layer: int, make_mlp: MakeMlp
    ) -> None:
        self.attention_norm = spec.norm(weights, f"{module}.input_layernorm")
        self.attention = Attention(weights, f"{module}.self_attn", spec, layer)
        self.mlp_norm = spec.norm(weights, f"{module}.post_attention_layernorm")
        self.mlp = make_mlp(weights, spec, module, layer)

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        x = ops.add(x, self.attention(ops, self.attention_norm(ops, x), angles))
        return ops.add(x, self.mlp(ops, self.mlp_norm(ops, x)))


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
        self.layers = [
            self.layer_class(weights, spec, f"model.layers.{layer}", layer, self.make_mlp)
            for layer in range(spec.layers)
        ]
        self.norm = spec.norm(weights, "model.norm")
        # A tied checkpoint may hold either table, or both; then each is used as it is.
        names = [EMBEDDING, HEAD]
        if spec.tied_head:
            names = [name for name in names if f"{name}.weight" in weights] or [EMBEDDING]
        tables = [weights.matrix({name: spec.vocab_size}, spec.hidden_size) for name in names]
        self.embedding, self.head = tables[0], tables[-1]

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
