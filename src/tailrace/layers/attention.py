from tailrace.layers.decoder_spec import DecoderSpec
from tailrace.layers.norm import RmsNorm
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


class Attention:
    """Grouped-query attention with rotary positions."""

    def __init__(self, weights: Weights, module: str, spec: DecoderSpec, layer: int) -> None:
        self.layer = layer
        self.window = spec.windows[layer]
        self.scale = spec.head_dim**-0.5
        self.widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        projections = {f"{module}.{name}_proj": width for name, width in zip("qkv", self.widths, strict=True)}
        self.qkv = weights.matrix(projections, spec.hidden_size, bias=spec.qkv_bias)
        self.output = weights.matrix(
            {f"{module}.o_proj": spec.hidden_size}, self.widths[0], bias=spec.output_bias
        )
        self.head_norms = [
            RmsNorm(weights, f"{module}.{name}_norm", spec.head_dim, spec.epsilon)
            for name in "qk"
            if spec.head_norms
        ]

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = ops.split(ops.linear(x, self.qkv), self.widths)
        if self.head_norms:
            q, k = self.head_norms[0](ops, q), self.head_norms[1](ops, k)
        q, k = ops.rope(q, angles), ops.rope(k, angles)
        return ops.linear(ops.paged_attention(q, k, v, self.layer, self.scale, self.window), self.output)
