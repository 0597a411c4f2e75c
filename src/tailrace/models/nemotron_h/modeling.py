from tailrace.checkpoint import ModelConfig
from tailrace.layers.attention import Attention
from tailrace.layers.decoder import Decoder, EmbeddingAndHead, Layer, Mixer, Mlp, staged
from tailrace.layers.decoder_spec import DecoderSpec, Size
from tailrace.layers.deepseek_moe import SigmoidRouting
from tailrace.layers.mamba import Mamba2
from tailrace.layers.mlp import Moe, SharedExpertMoe, SquaredReluMlp, squared_relu_experts
from tailrace.layers.weights import Weights
from tailrace.models.nemotron_h.config import completed, read_decoder_spec, read_pattern
from tailrace.ops import CacheShape, Ops, Tensor


class NemotronH:
    """Each layer has only one part: Mamba-2, attention, an MLP or experts. There is no position encoding."""

    skipped_tensors = ("mtp.*",)
    split_by = (*Decoder.split_by, "moe_expert")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        config = completed(config)
        pattern = read_pattern(config)
        # The published checkpoints say "backbone", and transformers' own modules "model".
        prefix = "model" if "model.norm_f.weight" in weights else "backbone"
        spec = read_decoder_spec(config, len(pattern), prefix)
        self.vocab_size, self.hidden_size = spec.vocab_size, spec.hidden_size
        self.default_context = self.longest_context = spec.max_positions
        heads, kv_heads = map(len, weights.shard.heads(spec.heads, spec.kv_heads))
        self.cache_shape = CacheShape(spec.layers, kv_heads, spec.head_dim)
        self.query_width = heads * spec.head_dim

        def build(layer: int) -> Layer:
            norm = spec.norm(weights, f"{prefix}.layers.{layer}.norm")
            mixer = _mixer(weights, spec, config, layer, pattern[layer])
            return lambda ops, x, angles: ops.add(x, mixer(ops, norm(ops, x), angles))

        if weights.shard.stage_count == 1:
            self.layers = [build(layer) for layer in range(spec.layers)]
        else:
            self.layers = staged(weights, f"{prefix}.layers", spec.layers, build)
        self.norm = spec.norm(weights, f"{prefix}.norm_f")
        self.tables = EmbeddingAndHead(weights, spec, f"{prefix}.embeddings")

    def embed(self, ops: Ops) -> Tensor:
        return self.tables.embed(ops)

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(ops, x, None)
        return self.norm(ops, x)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self.tables.logits(ops, hidden)


def _mixer(weights: Weights, spec: DecoderSpec, config: ModelConfig, layer: int, kind: str) -> Mixer:
    module = f"{spec.prefix}.layers.{layer}.mixer"
    if kind == "M":
        return Mamba2(weights, module, spec, config)
    if kind == "*":
        return Attention(weights, module, spec, layer)
    if kind == "E":
        mlp = _moe(weights, module, spec, config)
    else:
        mlp = SquaredReluMlp(weights, module, spec.hidden_size, spec.intermediate_size, bias=spec.mlp_bias)
    return lambda ops, x, angles: mlp(ops, x)


def _moe(weights: Weights, module: str, spec: DecoderSpec, config: ModelConfig) -> Mlp:
    """With `moe_latent_size`, the routed experts work in that narrower space. The router does not."""
    hidden, latent = spec.hidden_size, config.value("moe_latent_size", Size | None, None)
    inner, shared_inner = (
        config.value(f"{kind}_intermediate_size", Size) for kind in ("moe", "moe_shared_expert")
    )
    routing = SigmoidRouting(config, experts=8, chosen=2).of_layer(weights, f"{module}.gate")
    router = weights.matrix({f"{module}.gate": routing.experts}, hidden, exact=True)
    experts = squared_relu_experts(weights, f"{module}.experts", routing.experts, latent or hidden, inner)
    routed = Moe(weights, router, routing, experts)
    shared = SquaredReluMlp(weights, f"{module}.shared_experts", hidden, shared_inner, bias=spec.mlp_bias)
    if latent is None:
        return SharedExpertMoe(routed, shared)
    down = weights.matrix({f"{module}.fc1_latent_proj": latent}, hidden, bias=spec.mlp_bias)
    up = weights.matrix({f"{module}.fc2_latent_proj": hidden}, latent, bias=spec.mlp_bias)
    return lambda ops, x: ops.add(ops.linear(routed(ops, ops.linear(x, down), x), up), shared(ops, x))
