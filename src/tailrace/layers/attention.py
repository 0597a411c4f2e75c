from tailrace.layers.decoder_spec import DecoderSpec
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


class Attention:
    """Grouped-query attention with rotary positions."""

    def __init__(self, weights: Weights, module: str, spec: DecoderSpec, layer: int) -> None:
        self.layer = layer
        self.window = spec.windows[layer]
        self.head_dim = spec.head_dim
        self.scale = spec.attention_scale or spec.head_dim**-0.5
        self.sinks = weights.vector(f"{module}.sinks", spec.heads) if spec.sinks else None
        self.widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        projections = {f"{module}.{name}_proj": width for name, width in zip("qkv", self.widths, strict=True)}
        if spec.fused_qkv:
            projections = {f"{module}.qkv_proj": sum(self.widths)}
        self.qkv = weights.matrix(projections, spec.hidden_size, bias=spec.qkv_bias)
        self.output = weights.matrix(
            {f"{module}.o_proj": spec.hidden_size}, self.widths[0], bias=spec.output_bias
        )
        self.head_norms = [
            spec.norm(weights, f"{module}.{name}_norm", spec.head_dim) for name in "qk" if spec.head_norms
        ]

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = ops.split(ops.linear(x, self.qkv), self.widths)
        if self.head_norms:
            q, k = self.head_norms[0](ops, q), self.head_norms[1](ops, k)
        q, k = ops.rope(q, angles, self.head_dim), ops.rope(k, angles, self.head_dim)
        attended = ops.paged_attention(q, k, v, self.layer, self.scale, self.window, self.sinks)
        return ops.linear(attended, self.output)
