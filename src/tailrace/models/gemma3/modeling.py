from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder, DecoderLayer, Mixer, Mlp
from tailrace.layers.decoder_spec import DecoderSpec, Size, SmallSize, read_spec
from tailrace.layers.mlp import GELU_GATE, GatedMlp
from tailrace.layers.rope import Positive, read_rotary
from tailrace.layers.weights import Weights
from tailrace.models.gemma3.routing import with_rope_of
from tailrace.models.wrapper import TOWER_TENSORS, has_vision_tower, image_inputs, text_config, text_modules
from tailrace.ops import Ops, Tensor

# The published wrappers leave out every key that has transformers' default.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "tie_word_embeddings": True,
}


class Gemma3Layer(DecoderLayer):
    """Each branch is normalized on its way out too."""

    def __init__(self, weights: Weights, spec: DecoderSpec, module: str, attention: Mixer, mlp: Mlp) -> None:
        super().__init__(weights, spec, module, attention, mlp)
        self.attended_norm = self.mlp_norm
        self.mlp_norm, self.fed_norm = (
            spec.norm(weights, f"{module}.{side}_feedforward_layernorm") for side in ("pre", "post")
        )

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        x = ops.add(x, self.attended_norm(ops, self.attention(ops, self.attention_norm(ops, x), angles)))
        return ops.add(x, self.fed_norm(ops, self.mlp(ops, self.mlp_norm(ops, x))))


class Gemma3(Decoder):
    skipped_tensors = TOWER_TENSORS
    layer_class = Gemma3Layer

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        text = text_config(config).with_defaults(**_DEFAULTS)
        period = text.value("sliding_window_pattern", Size, 6)
        layers = text.value("num_hidden_layers", SmallSize)
        kinds = ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)]
        text = text.with_defaults(layer_types=kinds)
        bias = text.value("attention_bias", bool, False)
        spec = read_spec(
            with_rope_of(text, "full_attention"),
            max_positions=131072,
            kv_heads=4,
            head_dim=256,
            window=text.value("sliding_window", Size | None, 4096),
            attention_scale=text.value("query_pre_attn_scalar", Positive, 256) ** -0.5,
            head_norms=True,
            norm_offset=1,
            qkv_bias=bias,
            output_bias=bias,
            sees_ahead=has_vision_tower(config),
            **text_modules(config, weights),
        )
        super().__init__(weights, spec)
        self.images = image_inputs(config, weights, spec, 262144)
        self.windows = spec.windows
        local = read_rotary(with_rope_of(text, "sliding_attention"), spec.head_dim, spec.max_positions)
        self.local_rotary = weights.constant(local.frequencies), local.scale

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> GatedMlp:
        return GatedMlp(
            weights, f"{module}.mlp", spec.hidden_size, spec.intermediate_size, bias=False, gate=GELU_GATE
        )

    def embed(self, ops: Ops) -> Tensor:
        return ops.scale(super().embed(ops), self.hidden_size**0.5)

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        x = self.images(ops, x).x
        whole = ops.rotary_angles(self.frequencies, self.rotary_scale)
        local = ops.rotary_angles(*self.local_rotary)
        for layer, window in zip(self.layers, self.windows, strict=True):
            x = layer(ops, x, local if window else whole)
        return self.norm(ops, x)
