"""The decoder that DeepSeek-V3 began: latent attention, and grouped experts beside shared ones."""

import math
from typing import Annotated

import msgspec

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder import Decoder, Mixer, Mlp
from tailrace.layers.decoder_spec import DecoderSpec, Size, SmallSize, read_spec
from tailrace.layers.latent import LatentAttention, LatentShape
from tailrace.layers.mlp import GatedMlp
from tailrace.layers.moe import Moe, Routing
from tailrace.layers.prediction import Prediction, require_layer
from tailrace.layers.rope import Positive, Yarn, read_scaling
from tailrace.layers.weights import Weights
from tailrace.ops import Grouping, Ops, Tensor

Count = Annotated[int, msgspec.Meta(ge=0, le=2**14)]


class LatentDecoder(Decoder):
    """A family first gives the config its defaults for the keys that have none here."""

    split_by = (*Decoder.split_by, "moe_expert")

    def __init__(self, config: ModelConfig, weights: Weights, query_rank: int | None, in_pairs: bool) -> None:
        rotated = config.value("qk_rope_head_dim", SmallSize, 64)
        layers = config.value("num_hidden_layers", SmallSize)
        plain = config.value("qk_nope_head_dim", SmallSize)
        self.shape = LatentShape(
            query_rank,
            config.value("kv_lora_rank", SmallSize, 512),
            plain,
            config.value("v_head_dim", SmallSize),
            in_pairs,
        )
        self.routing = Routing.read(config, 256, 8, config.value("norm_topk_prob", bool, True))
        self.groups = _read_groups(config, self.routing)
        self.factor = config.value("routed_scaling_factor", Positive, 2.5)
        self.expert_size = config.value("moe_intermediate_size", Size, 2048)
        self.shared_size = self.expert_size * config.value("n_shared_experts", Count, 1)
        self.is_dense = [*self.dense_layers(config, layers)[:layers], False]
        # The layers after the last are for drafting tokens.
        self.skipped_tensors = ("*.rotary_emb.inv_freq", *(f"model.layers.{layers + i}.*" for i in range(8)))

        context = config.value("max_position_embeddings", Size)
        bias = config.value("attention_bias", bool, False)
        scale, scaling = (plain + rotated) ** -0.5, read_scaling(config, context)
        if isinstance(scaling, Yarn):
            scale *= (1 + 0.1 * scaling.mscale_all_dim * math.log(max(scaling.factor, 1))) ** 2
        config = config.overridden(head_dim=rotated, num_key_value_heads=1, layer_types=None)
        self.spec = read_spec(
            config, max_positions=context, attention_scale=scale, qkv_bias=bias, output_bias=bias
        )
        super().__init__(weights, self.spec)

    def prediction(self, weights: Weights) -> Prediction:
        spec, layer = self.spec, len(self.layers)
        place = _, _, module = weights, spec, f"model.layers.{layer}"
        require_layer(weights, f"{module}.eh_proj")
        next_norm, state_norm, last_norm = (
            spec.norm(weights, f"{module}.{name}") for name in ("enorm", "hnorm", "shared_head.norm")
        )
        join = weights.matrix({f"{module}.eh_proj": spec.hidden_size}, 2 * spec.hidden_size)
        block = self.layer_class(*place, self.make_attention(*place, layer), self.make_mlp(*place, layer))

        def predict(ops: Ops, states: Tensor, following: Tensor) -> Tensor:
            x = ops.linear(ops.concatenate(next_norm(ops, following), state_norm(ops, states)), join)
            return last_norm(ops, block(ops, x, ops.rotary_angles(self.frequencies, self.rotary_scale)))

        return Prediction(spec.hidden_size, self.forward, self.logits, predict, self.logits)

    def dense_layers(self, config: ModelConfig, layers: int) -> list[bool]:
        return [layer < config.value("first_k_dense_replace", Count, 3) for layer in range(layers)]

    def make_attention(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mixer:
        return LatentAttention(weights, f"{module}.self_attn", spec, self.shape)

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mlp:
        if self.is_dense[layer]:
            return super().make_mlp(weights, spec, module, layer)
        bias = weights.vector(f"{module}.mlp.gate.e_score_correction_bias", self.routing.experts)
        routing = self.routing._replace(grouping=Grouping(bias, *self.groups, self.factor))
        routed = Moe.of_modules(weights, f"{module}.mlp", routing, spec.hidden_size, self.expert_size)
        if not self.shared_size:
            return routed
        shared = GatedMlp(
            weights, f"{module}.mlp.shared_experts", spec.hidden_size, self.shared_size, bias=False
        )
        return lambda ops, x: ops.add(routed(ops, x), shared(ops, x))


def _read_groups(config: ModelConfig, routing: Routing) -> tuple[int, int]:
    groups, best = config.value("n_group", SmallSize), config.value("topk_group", SmallSize)
    size, left = divmod(routing.experts, groups)
    if left or size < 2 or best > groups or best * size < routing.chosen:
        raise CheckpointError(
            f"{routing.chosen} of {routing.experts} experts cannot be chosen from the best {best} "
            f"(topk_group) of {groups} (n_group) equal groups of two or more."
        )
    return groups, best
