from functools import partial, reduce
from typing import Annotated, Literal

import msgspec
import numpy as np

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder import Mixer
from tailrace.layers.decoder_spec import DecoderSpec, Size, SmallSize, read_spec
from tailrace.layers.delta_net import DeltaNet
from tailrace.layers.mlp import GatedMlp
from tailrace.layers.moe import Moe, Routing
from tailrace.layers.prediction import Prediction, require_layer
from tailrace.layers.tables import Tables
from tailrace.layers.weights import Weights
from tailrace.models.qwen4_exp.attention import SparseAttention
from tailrace.models.qwen4_exp.config import text_config
from tailrace.models.qwen4_exp.ngrams import Ngrams
from tailrace.models.qwen4_exp.streams import Connection, stream_norm
from tailrace.models.target import IMAGE_COLUMNS
from tailrace.ops import CacheShape, Ops, Tensor

_LayerType = Literal["linear_attention", "full_attention", "indexed_attention"]


class Qwen4ExpLayer:
    def __init__(
        self,
        weights: Weights,
        module: str,
        spec: DecoderSpec,
        config: ModelConfig,
        kind: _LayerType,
        has_ngrams: bool,
    ) -> None:
        streams, rank = _read_streams(config)
        self.ngrams = Ngrams(weights, f"{module}.ple", spec, config, streams) if has_ngrams else None
        self.attention: Mixer = (
            DeltaNet(
                weights, f"{module}.linear_attn", spec, config, config.get("output_gate_type") != "sigmoid"
            )
            if kind == "linear_attention"
            else SparseAttention(weights, f"{module}.self_attn", spec, config)
        )
        self.to_attention, self.to_mlp = (
            Connection(weights, f"{module}.{name}_hyper_connection", spec, streams, rank)
            for name in ("attn", "mlp")
        )
        hidden, inner = spec.hidden_size, config.value("moe_intermediate_size", Size, 512)
        routing = Routing.read(config, 512, 10, config.value("norm_topk_prob", bool, True))
        self.routed = Moe.of_modules(weights, f"{module}.mlp", routing, hidden, inner)
        self.shared = GatedMlp(
            weights, f"{module}.mlp.shared_expert", hidden, spec.intermediate_size, bias=False
        )
        self.shared_gate = weights.matrix({f"{module}.mlp.shared_expert_gate": 1}, hidden, exact=True)

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        x = self.ngrams(ops, x) if self.ngrams else x
        x = self.to_attention.around(ops, x, lambda mixture: self.attention(ops, mixture, angles))
        return self.to_mlp.around(ops, x, partial(self._mlp, ops))

    def _mlp(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.spread(self.shared(ops, x), ops.linear(x, self.shared_gate), onto=self.routed(ops, x))


class Qwen4Exp:
    """Delta nets with some sparse attention, over several residual streams."""

    skipped_tensors: tuple[str, ...] = ("mtp.*", "model.visual.*")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.vision_tower = "model.visual" if "vision_config" in config else None
        prefix = "model.language_model" if "text_config" in config else "model"
        config = text_config(config)
        shared_size = config.value("shared_expert_intermediate_size", Size, 512)
        spec = read_spec(
            config.overridden(layer_types=None, intermediate_size=shared_size),
            max_positions=32768,
            kv_heads=2,
            head_dim=256,
            rotated_share=config.value("rotated_share", Annotated[float, msgspec.Meta(gt=0, le=1)]),
            norm_offset=1,
        )
        self.config, self.spec = config, spec
        self.vocab_size, self.hidden_size = spec.vocab_size, spec.hidden_size
        self.default_context = spec.max_positions
        self.longest_context = max(spec.max_positions, spec.rotary.reach)
        self.cache_shape = CacheShape(0, spec.kv_heads, spec.head_dim)
        self.query_width = spec.heads * spec.head_dim

        self.rotary = weights.constant(spec.rotary.frequencies), spec.rotary.scale
        # Time, height and width take turns among the frequencies, until the last two have had their shares.
        sections, pairs = config.value("mrope_section", tuple[int, int, int]), len(spec.rotary.frequencies)
        self.axes = weights.constant(
            np.array([i % 3 * (i < 3 * sections[i % 3]) for i in range(pairs)], np.float32)
        )
        with_ngrams = config.value("ple_layer_ids", list[SmallSize] | None, None) or []  # counted from 1
        self.layers = [
            Qwen4ExpLayer(weights, f"{prefix}.layers.{layer}", spec, config, kind, layer + 1 in with_ngrams)
            for layer, kind in enumerate(_read_layer_types(config, spec.layers))
        ]
        self.last = Connection(
            weights, f"{prefix}.hyper_connection_mixer", spec, *_read_streams(config), adds=False
        )
        tables = Tables(weights, spec, f"{prefix}.embed_tokens")
        self.embedding, self.head = tables.embedding, tables.head

    def embed(self, ops: Ops) -> Tensor:
        return ops.embedding(self.embedding)

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        return self.last.read(ops, self._streams(ops, x))[0]

    def _streams(self, ops: Ops, x: Tensor) -> Tensor:
        widths = [self.hidden_size, *IMAGE_COLUMNS]
        features, is_image, shifts = ops.split(ops.given(sum(widths)), widths)
        angles = ops.rotary_angles(*self.rotary, shifts, self.axes)
        x = reduce(ops.concatenate, [ops.overlay(x, features, is_image)] * self.last.streams)
        for layer in self.layers:
            x = layer(ops, x, angles)
        return x

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.head)

    def prediction(self, weights: Weights) -> Prediction:
        spec, hidden, streams = self.spec, self.hidden_size, self.last.streams
        require_layer(weights, "mtp.fc_hidden")
        next_norm = spec.norm(weights, "mtp.pre_fc_norm_embedding")
        state_norm = stream_norm(weights, "mtp.pre_fc_norm_hidden", spec, streams)
        of_next, of_state = (weights.matrix({f"mtp.fc_{n}": hidden}, hidden) for n in ("embedding", "hidden"))
        layer = Qwen4ExpLayer(weights, "mtp.layers.0", spec, self.config, "full_attention", has_ngrams=False)
        last = Connection(weights, "mtp.hyper_connection_mixer", spec, *_read_streams(self.config), False)

        def predict(ops: Ops, states: Tensor, following: Tensor) -> Tensor:
            added = ops.linear(next_norm(ops, following), of_next)
            parts = ops.split(state_norm(ops, states), [hidden] * streams)
            x = reduce(ops.concatenate, [ops.add(ops.linear(part, of_state), added) for part in parts])
            return layer(ops, x, ops.rotary_angles(*self.rotary))

        def logits(mixer: Connection, ops: Ops, states: Tensor) -> Tensor:
            return self.logits(ops, mixer.read(ops, states)[0])

        return Prediction(
            streams * hidden, self._streams, partial(logits, self.last), predict, partial(logits, last)
        )


def _read_streams(config: ModelConfig) -> tuple[int, int]:
    streams = config.value("hc_count", Annotated[int, msgspec.Meta(ge=2, le=64)], 4)
    return streams, config.value("hc_lowrank", SmallSize, 320)


def _read_layer_types(config: ModelConfig, layers: int) -> list[_LayerType]:
    kinds: list[_LayerType] | None = config.value("layer_types", list[_LayerType] | None, None)
    if kinds is None:
        period = config.value("full_attention_interval", Size, 4)
        return ["linear_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)]
    if len(kinds) != layers:
        raise CheckpointError(f"layer_types has {len(kinds)} entries for {layers} layers.")
    return kinds
