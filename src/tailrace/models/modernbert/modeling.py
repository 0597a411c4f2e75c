"""ModernBERT: a pre-norm encoder with RoPE and a gated MLP, most of whose layers have a sliding window."""

from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tailrace.checkpoint import ModelConfig
from tailrace.checkpoint.pooling import Mode
from tailrace.errors import CheckpointError
from tailrace.layers.decoder_spec import Size, SmallSize
from tailrace.layers.norm import LayerNorm
from tailrace.layers.rope import Rotary, read_rotary
from tailrace.layers.weights import Weights
from tailrace.ops import CacheShape, Ops, Tensor

Kind = Literal["full_attention", "sliding_attention"]


def _layer_norm(config: ModelConfig, weights: Weights, module: str) -> LayerNorm:
    epsilon = config.value("norm_eps", Annotated[float, msgspec.Meta(ge=0, le=1)], 1e-5)
    bias = config.value("norm_bias", bool, False)
    return LayerNorm(weights, module, config.value("hidden_size", Size), epsilon, bias=bias)


def _read_kinds(config: ModelConfig) -> list[Kind]:
    layers = config.value("num_hidden_layers", SmallSize)
    kinds: list[Kind] | None = config.value("layer_types", list[Kind] | None, None)
    if kinds is None:
        period = config.value("global_attn_every_n_layers", SmallSize, 3)
        return ["sliding_attention" if layer % period else "full_attention" for layer in range(layers)]
    if len(kinds) != layers:
        raise CheckpointError(f"layer_types has {len(kinds)} entries for {layers} layers.")
    return kinds


def _read_rotary(config: ModelConfig, kind: Kind, head_dim: int, context: int) -> Rotary:
    """The published configs have a key for each kind's theta, and newer ones have `rope_parameters`."""
    theta = config.get("global_rope_theta", 160_000)
    if kind == "sliding_attention":
        theta = config.get("local_rope_theta", 10_000) or theta
    by_kind = config.value("rope_parameters", dict[Kind, dict[str, Any] | None] | None, None) or {}
    scaling = config.value("rope_scaling", dict[str, Any] | None, None) or {}
    own = {"rope_theta": theta, **(by_kind.get(kind) or {}), **scaling}
    return read_rotary(config.overridden(rope_parameters=own, rope_scaling=None), head_dim, context)


class ModernBertLayer:
    def __init__(self, config: ModelConfig, weights: Weights, layer: int, kind: Kind, head_dim: int) -> None:
        module = f"model.layers.{layer}"
        self.kind, self.head_dim = kind, head_dim
        self.hidden = hidden = config.value("hidden_size", Size)
        self.inner = inner = config.value("intermediate_size", Size)
        # `local_attention` is the span of both sides together.
        half_span = config.value("local_attention", Size, 128) // 2
        self.window = half_span + 1 if kind == "sliding_attention" else None
        self.is_silu = config.get("hidden_activation") == "silu"
        # The first layer's input has just been through the embedding's norm.
        self.attention_norm = _layer_norm(config, weights, f"{module}.attn_norm") if layer else None
        self.mlp_norm = _layer_norm(config, weights, f"{module}.mlp_norm")
        attention = partial(weights.matrix, bias=config.value("attention_bias", bool, False))
        self.qkv = attention({f"{module}.attn.Wqkv": 3 * hidden}, hidden)
        self.output = attention({f"{module}.attn.Wo": hidden}, hidden)
        mlp = partial(weights.matrix, bias=config.value("mlp_bias", bool, False))
        self.up = mlp({f"{module}.mlp.Wi": 2 * inner}, hidden)
        self.down = mlp({f"{module}.mlp.Wo": hidden}, inner)

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        normed = self.attention_norm(ops, x) if self.attention_norm else x
        q, k, v = ops.split(ops.linear(normed, self.qkv), [self.hidden] * 3)
        q, k = ops.rope(q, angles, self.head_dim), ops.rope(k, angles, self.head_dim)
        attended = ops.full_attention(q, k, v, self.head_dim**-0.5, window=self.window)
        x = ops.add(x, ops.linear(attended, self.output))
        gate, up = ops.split(ops.linear(self.mlp_norm(ops, x), self.up), [self.inner] * 2)
        inner = ops.gated(up, gate, is_silu=True) if self.is_silu else ops.activate(gate, "gelu", times=up)
        return ops.add(x, ops.linear(inner, self.down))


class ModernBert:
    task: ClassVar[Literal["embed", "rerank"]] = "embed"
    skipped_tensors: ClassVar[tuple[str, ...]] = ("head.*", "decoder.*")
    pooling_mode: Mode = "mean"
    token_types = 1

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.vocab_size = config.value("vocab_size", Size)
        self.hidden_size = self.query_width = hidden = config.value("hidden_size", Size)
        self.default_context = self.longest_context = config.value("max_position_embeddings", Size, 8192)
        heads = config.value("num_attention_heads", SmallSize)
        if hidden % (2 * heads):
            raise CheckpointError(f"hidden_size ({hidden}) does not give {heads} heads of an even size.")
        head_dim, kinds = hidden // heads, _read_kinds(config)
        self.cache_shape = CacheShape(1, heads, head_dim)
        rotaries = {kind: _read_rotary(config, kind, head_dim, self.longest_context) for kind in kinds}
        self.rotaries = {
            kind: (weights.constant(each.frequencies), each.scale) for kind, each in rotaries.items()
        }

        if "embeddings.tok_embeddings.weight" in weights:
            weights.add_prefix("model.")
        self.words = weights.matrix({"model.embeddings.tok_embeddings": self.vocab_size}, hidden)
        self.first_norm = _layer_norm(config, weights, "model.embeddings.norm")
        self.layers = [ModernBertLayer(config, weights, *each, head_dim) for each in enumerate(kinds)]
        self.last_norm = _layer_norm(config, weights, "model.final_norm")

    def embed(self, ops: Ops) -> Tensor:
        return self.first_norm(ops, ops.embedding(self.words))

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        angles = {kind: ops.rotary_angles(*rotary) for kind, rotary in self.rotaries.items()}
        for layer in self.layers:
            x = layer(ops, x, angles[layer.kind])
        return self.last_norm(ops, x)


class ModernBertReranker(ModernBert):
    task = "rerank"
    skipped_tensors = ()

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.pooling_mode = config.value("classifier_pooling", Literal["cls", "mean"], "cls")
        hidden, bias = self.hidden_size, config.value("classifier_bias", bool, False)
        self.dense = weights.matrix({"head.dense": hidden}, hidden, bias=bias)
        self.head_norm = _layer_norm(config, weights, "head.norm")
        self.classifier = weights.matrix({"classifier": 1}, hidden, bias=True)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(self.head_norm(ops, ops.gelu(ops.linear(hidden, self.dense))), self.classifier)
