"""The pre-norm dense decoder that Llama and its relatives share."""

from tailrace.layers.attention import Attention
from tailrace.layers.decoder_spec import DecoderSpec
from tailrace.layers.mlp import GatedMlp
from tailrace.layers.norm import RmsNorm
from tailrace.layers.weights import Weights
from tailrace.ops import CacheShape, Ops, Tensor

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class DecoderLayer:
    def __init__(self, weights: Weights, spec: DecoderSpec, layer: int) -> None:
        module, hidden = f"model.layers.{layer}", spec.hidden_size
        self.attention_norm = RmsNorm(weights, f"{module}.input_layernorm", hidden, spec.epsilon)
        self.attention = Attention(weights, f"{module}.self_attn", spec, layer)
        self.mlp_norm = RmsNorm(weights, f"{module}.post_attention_layernorm", hidden, spec.epsilon)
        self.mlp = GatedMlp(weights, f"{module}.mlp", hidden, spec.intermediate_size, bias=spec.mlp_bias)

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        x = ops.add(x, self.attention(ops, self.attention_norm(ops, x), angles))
        return ops.add(x, self.mlp(ops, self.mlp_norm(ops, x)))


class Decoder:
    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.hidden_size
        self.default_context = spec.max_positions
        self.longest_context = max(spec.max_positions, spec.rotary.reach)
        self.cache_shape = CacheShape(spec.layers, spec.kv_heads, spec.head_dim)
        self.query_width = spec.heads * spec.head_dim

        self.frequencies = weights.constant(spec.rotary.frequencies)
        self.rotary_scale = spec.rotary.scale
        self.layers = [DecoderLayer(weights, spec, layer) for layer in range(spec.layers)]
        self.norm = RmsNorm(weights, "model.norm", spec.hidden_size, spec.epsilon)
        # A tied checkpoint may hold either table, or both; then each is used as it is.
        names = [EMBEDDING, HEAD]
        if spec.tied_head:
            names = [name for name in names if f"{name}.weight" in weights] or [EMBEDDING]
        tables = [weights.matrix({name: spec.vocab_size}, spec.hidden_size) for name in names]
        self.embedding, self.head = tables[0], tables[-1]

    def embed(self, ops: Ops) -> Tensor:
        return ops.embedding(self.embedding)

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        angles = ops.rotary_angles(self.frequencies, self.rotary_scale)
        for layer in self.layers:
            x = layer(ops, x, angles)
        return self.norm(ops, x)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.head)
