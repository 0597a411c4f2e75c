from collections.abc import Callable
from functools import partial, reduce
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.attention import Attention
from tailrace.layers.decoder import EmbeddingAndHead, Layer, Mixer, Mlp, MtpModule, require_layer, staged
from tailrace.layers.decoder_spec import DecoderSpec, Size, SmallSize
from tailrace.layers.delta_net import DeltaNet, read_linear_layers, read_taps
from tailrace.layers.hybrid import read_hybrid_spec, shared_expert_moe
from tailrace.layers.mlp import GatedMlp, Routing
from tailrace.layers.norm import RmsNorm
from tailrace.layers.weights import Weights
from tailrace.models.qwen_wrapper import hybrid_image_inputs, text_config
from tailrace.models.wrapper import TOWER_TENSORS, text_modules
from tailrace.ops import CacheShape, NgramHash, Ops, RowLayout, Tensor


class SparseAttention(Attention):
    """Gated attention over the groups of tokens that a small indexer chooses. Every rank has the indexer."""

    def __init__(self, weights: Weights, module: str, spec: DecoderSpec, config: ModelConfig) -> None:
        super().__init__(weights, module, spec, layer=0)
        self.owner, size = module, spec.head_dim
        index_heads, self.index_dim = (
            config.value(f"indexer_{key}", SmallSize) for key in ("n_heads", "head_dim")
        )
        self.group = config.value("indexer_compress_ratio", Annotated[int, msgspec.Meta(ge=1, le=256)])
        self.budget = config.value("indexer_budget", Annotated[int, msgspec.Meta(ge=1, le=2**16)])
        rotated = 2 * len(spec.rotary.frequencies)
        if self.budget % self.group or self.index_dim < rotated:
            raise CheckpointError(
                "indexer_budget must be a multiple of indexer_compress_ratio, and indexer_head_dim must hold "
                f"RoPE's {rotated} dimensions."
            )
        self.layout = RowLayout(self.widths[-1] // size, size, self.widths[-1], size)
        self.index_widths = [index_heads * self.index_dim, self.index_dim]
        modules = {"index_qk_proj": sum(self.index_widths)}
        if f"{module}.indexer.q_proj.weight" in weights:  # As GGUF has it.
            modules = dict(zip(("q_proj", "k_proj"), self.index_widths, strict=True))
        self.indexer = weights.matrix(
            {f"{module}.indexer.{name}": rows for name, rows in modules.items()}, spec.hidden_size
        )
        self.index_norms = [
            spec.norm(weights, f"{module}.indexer.{name}_layernorm", self.index_dim) for name in "qk"
        ]
        # A group's key is the mean of its tokens', at the angles of its first.
        self.mean = weights.constant(np.full((self.group, self.index_dim), 1 / self.group, np.float32))
        self.first = weights.constant(np.eye(self.group, 1, dtype=np.float32).repeat(rotated, axis=1))

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        gate, q, k, v = ops.split(ops.linear(x, self.qkv), self.widths)
        index_q, index_k = ops.split(ops.linear(x, self.indexer), self.index_widths)
        chosen = self._choose(ops, index_q, index_k, angles)
        q, k = (
            ops.rope(norm(ops, each), angles, self.head_dim)
            for norm, each in zip(self.head_norms, (q, k), strict=True)
        )
        attended = ops.row_attention(q, ops.concatenate(k, v), self.layout, self.owner, self.scale, chosen)
        return self.ranks.sum(ops, ops.linear(ops.gated(attended, gate), self.output))

    def _choose(self, ops: Ops, q: Tensor, k: Tensor, angles: Tensor) -> Tensor:
        owner, (query_norm, key_norm) = f"{self.owner}.indexer", self.index_norms
        q = ops.rope(query_norm(ops, q), angles, self.index_dim)
        k = key_norm(ops, ops.convolve(k, self.mean, f"{owner}.keys"))
        k = ops.rope(k, ops.convolve(angles, self.first, f"{owner}.angles"), self.index_dim)
        return ops.choose_positions(q, k, None, owner, self.budget, self.group)


def stream_norm(weights: Weights, module: str, spec: DecoderSpec, streams: int) -> RmsNorm:
    return RmsNorm(weights, module, spec.hidden_size, spec.epsilon, spec.norm_offset, streams)


class Connection:
    def __init__(
        self, weights: Weights, module: str, spec: DecoderSpec, streams: int, rank: int, adds: bool = True
    ) -> None:
        self.streams, self.widths = streams, [rank, streams * adds]
        self.norm = stream_norm(weights, f"{module}.hc_norm", spec, streams)
        modules = {f"{module}.input_mix_weight_down": rank} | (
            {f"{module}.block_inject_weight": streams} if adds else {}
        )
        self.down = weights.matrix(modules, streams * spec.hidden_size)
        self.up = weights.matrix({f"{module}.input_mix_weight_up": streams * spec.hidden_size}, rank)

    def read(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mixture, and the logits of what each stream is to gain."""
        normed = self.norm(ops, x)
        low, gains = ops.split(ops.scale(ops.linear(normed, self.down), 1 / self.streams), self.widths)
        return ops.mix_streams(normed, ops.linear(ops.gated(low, low), self.up), self.streams), gains

    def around(self, ops: Ops, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        mixture, gains = self.read(ops, x)
        return ops.spread(block(mixture), gains, 2, x)


class Ngrams:
    """Adds a hashed n-gram embedding to each residual stream, gated by its similarity to that stream."""

    def __init__(
        self, weights: Weights, module: str, spec: DecoderSpec, config: ModelConfig, streams: int
    ) -> None:
        self.owner, self.streams = module, streams
        self.length = config.value("ngram_size", Annotated[int, msgspec.Meta(ge=2, le=16)], 3)
        heads = (self.length - 1) * config.value("heads_per_ngram", SmallSize, 8)
        width = config.value("ple_embed_dim", Size | None, None) or spec.hidden_size
        if width % heads:
            raise CheckpointError(f"ple_embed_dim ({width}) is no multiple of the {heads} n-gram heads.")
        ends = config.value("eos_token_id", int | Annotated[list[int], msgspec.Meta(min_length=1)])
        embedding = f"{module}.ple_embedding"
        self.hash = NgramHash(
            weights.integers(f"{embedding}.layer_multipliers", self.length),
            weights.integers(f"{embedding}.ngram_heads_vocab_sizes", heads),
            weights.integers(f"{embedding}.ngram_heads_offsets", heads),
            ends if isinstance(ends, int) else ends[0],
        )
        multipliers, sizes, offsets, boundary = self.hash
        largest_id = max(spec.vocab_size - 1, boundary)
        if (
            min(sizes) < 1
            or min(*multipliers, *offsets, boundary) < 0
            or max(multipliers) * largest_id >= 2**63
        ):
            raise CheckpointError(f"The hash of {embedding!r} has a number that is out of range.")
        rows = max(
            heads * config.value("ngram_vocab_size_base", Size, 20_000_000), *map(int.__add__, sizes, offsets)
        )
        self.table = weights.table(f"{embedding}.ngram_embedding", rows, width // heads)
        self.widths = [streams * spec.hidden_size, spec.hidden_size]
        self.input = weights.matrix(
            {f"{module}.key_proj": self.widths[0], f"{module}.value_proj": self.widths[1]}, width
        )
        self.key_norm, self.query_norm, self.norm = (
            stream_norm(weights, f"{module}.norm_{name}", spec, streams) for name in ("key", "query", "conv")
        )
        taps = config.value("ple_conv_kernel_size", SmallSize, 4)
        self.taps = read_taps(weights, f"{module}.conv1d", self.widths[0], taps)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        key, value = ops.split(
            ops.linear(ops.ngram_embedding(self.table, self.hash), self.input), self.widths
        )
        taken = ops.spread(
            value, ops.agreement(self.key_norm(ops, key), self.query_norm(ops, x), self.streams)
        )
        nearby = ops.convolve(self.norm(ops, taken), self.taps, self.owner, self.length, has_silu=True)
        return ops.add(x, ops.add(taken, nearby))


class Qwen4ExpLayer:
    def __init__(
        self,
        weights: Weights,
        module: str,
        spec: DecoderSpec,
        config: ModelConfig,
        mlp: Mlp,
        *,
        is_linear: bool = False,
        has_ngrams: bool = False,
    ) -> None:
        streams, rank = _read_streams(config)
        self.ngrams = Ngrams(weights, f"{module}.ple", spec, config, streams) if has_ngrams else None
        is_silu = config.get("output_gate_type") != "sigmoid"
        self.attention: Mixer = (
            DeltaNet(weights, f"{module}.linear_attn", spec, config, is_silu=is_silu)
            if is_linear
            else SparseAttention(weights, f"{module}.self_attn", spec, config)
        )
        self.to_attention, self.to_mlp = (
            Connection(weights, f"{module}.{name}_hyper_connection", spec, streams, rank)
            for name in ("attn", "mlp")
        )
        self.mlp = mlp

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        x = self.ngrams(ops, x) if self.ngrams else x
        x = self.to_attention.around(ops, x, lambda mixture: self.attention(ops, mixture, angles))
        return self.to_mlp.around(ops, x, partial(self.mlp, ops))


class Qwen4Exp:
    """A hybrid of Gated DeltaNet and sparse attention layers, over several residual streams."""

    skipped_tensors: tuple[str, ...] = ("mtp.*", *TOWER_TENSORS)
    split_by: tuple[str, ...] = ("tensor", "pipeline", "moe_expert")
    defaults: ClassVar[dict[str, int]] = {}

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        wrapper, prefix = config, text_modules(config, weights)["prefix"]
        self.config = config = text_config(config).with_defaults(**self.defaults)
        self.spec = spec = read_hybrid_spec(config, kv_heads=2, rotated_share=1, prefix=prefix)
        self.vocab_size, self.hidden_size = spec.vocab_size, spec.hidden_size
        self.default_context = spec.max_positions
        self.longest_context = max(spec.max_positions, spec.rotary.reach)
        heads, kv_heads = map(len, weights.shard.heads(spec.heads, spec.kv_heads))
        self.cache_shape = CacheShape(0, kv_heads, spec.head_dim)
        self.query_width = heads * spec.head_dim

        self.images = hybrid_image_inputs(wrapper, weights, spec)
        self.rotary = weights.constant(spec.rotary.frequencies), spec.rotary.scale
        is_linear = read_linear_layers(config, spec.layers)
        with_ngrams = config.value("ple_layer_ids", list[SmallSize] | None, None) or []  # counted from 1

        def build(layer: int) -> Layer:
            module = f"{spec.prefix}.layers.{layer}"
            kinds = {"is_linear": is_linear[layer], "has_ngrams": layer + 1 in with_ngrams}
            return Qwen4ExpLayer(weights, module, spec, config, self.make_mlp(weights, module), **kinds)

        if weights.shard.stage_count == 1:
            self.layers = [build(layer) for layer in range(spec.layers)]
        else:
            self.layers = staged(weights, f"{spec.prefix}.layers", spec.layers, build)
        self.last = Connection(
            weights, f"{spec.prefix}.hyper_connection_mixer", spec, *_read_streams(config), adds=False
        )
        self.tables = EmbeddingAndHead(weights, spec)

    def make_mlp(self, weights: Weights, module: str) -> Mlp:
        routing = Routing.read(self.config, 512, 10, self.config.value("norm_topk_prob", bool, True))
        return shared_expert_moe(weights, f"{module}.mlp", self.config, routing)

    def embed(self, ops: Ops) -> Tensor:
        return self.tables.embed(ops)

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        return self.last.read(ops, self._streams(ops, x))[0]

    def _streams(self, ops: Ops, x: Tensor) -> Tensor:
        x, _, mrope, _ = self.images(ops, x)
        angles = ops.rotary_angles(*self.rotary, *mrope)
        x = reduce(ops.concatenate, [x] * self.last.streams)
        for layer in self.layers:
            x = layer(ops, x, angles)
        return x

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self.tables.logits(ops, hidden)

    def mtp_module(self, weights: Weights) -> MtpModule:
        spec, hidden, streams = self.spec, self.hidden_size, self.last.streams
        join = _read_mtp_input(weights, hidden)
        next_norm = spec.norm(weights, "mtp.pre_fc_norm_embedding")
        state_norm = stream_norm(weights, "mtp.pre_fc_norm_hidden", spec, streams)
        layer = Qwen4ExpLayer(
            weights, "mtp.layers.0", spec, self.config, self.make_mlp(weights, "mtp.layers.0")
        )
        last = Connection(weights, "mtp.hyper_connection_mixer", spec, *_read_streams(self.config), False)

        def predict(ops: Ops, states: Tensor, following: Tensor) -> Tensor:
            parts = ops.split(state_norm(ops, states), [hidden] * streams)
            x = reduce(ops.concatenate, join(ops, next_norm(ops, following), parts))
            return layer(ops, x, ops.rotary_angles(*self.rotary))

        def logits(mixer: Connection, ops: Ops, states: Tensor) -> Tensor:
            return self.logits(ops, mixer.read(ops, states)[0])

        return MtpModule(
            streams * hidden, self._streams, partial(logits, self.last), predict, partial(logits, last)
        )


class Qwen4Moe(Qwen4Exp):
    defaults: ClassVar[dict[str, int]] = {
        "indexer_n_heads": 4,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }


class Qwen4(Qwen4Exp):
    """With dense MLPs."""

    split_by = ("tensor", "pipeline")
    defaults = Qwen4Moe.defaults | {"indexer_n_heads": 16}

    def make_mlp(self, weights: Weights, module: str) -> Mlp:
        return GatedMlp(weights, f"{module}.mlp", self.hidden_size, self.spec.intermediate_size, bias=False)


def _read_mtp_input(weights: Weights, hidden: int) -> Callable[[Ops, Tensor, list[Tensor]], list[Tensor]]:
    """Projects the next token's embedding together with each stream. GGUF joins the two matrices in one."""
    if "mtp.fc.weight" in weights and "mtp.fc_hidden.weight" not in weights:
        both = weights.matrix({"mtp.fc": hidden}, 2 * hidden)
        return lambda ops, following, parts: [ops.linear(ops.concatenate(following, x), both) for x in parts]
    require_layer(weights, "mtp.fc_hidden")
    of_next, of_state = (weights.matrix({f"mtp.fc_{n}": hidden}, hidden) for n in ("embedding", "hidden"))

    def join(ops: Ops, following: Tensor, parts: list[Tensor]) -> list[Tensor]:
        added = ops.linear(following, of_next)
        return [ops.add(ops.linear(part, of_state), added) for part in parts]

    return join


def _read_streams(config: ModelConfig) -> tuple[int, int]:
    streams = config.value("hc_count", Annotated[int, msgspec.Meta(ge=2, le=64)], 4)
    return streams, config.value("hc_lowrank", SmallSize, 320)
