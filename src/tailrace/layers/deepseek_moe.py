"""DeepSeek-V3's mixture of experts and its MTP layer, which other families have taken over."""

from dataclasses import replace
from typing import Annotated

import msgspec

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder import Decoder, Mlp, MtpModule, require_layer
from tailrace.layers.decoder_spec import DecoderSpec, Size, SmallSize
from tailrace.layers.mlp import GatedMlp, Moe, Routing, SharedExpertMoe
from tailrace.layers.rope import Positive
from tailrace.layers.weights import Weights
from tailrace.ops import Grouping, Ops, Tensor

Count = Annotated[int, msgspec.Meta(ge=0, le=2**14)]


class SigmoidRouting:
    """Routing by sigmoid scores plus a bias for each expert, among the best groups. See `Grouping`."""

    def __init__(self, config: ModelConfig, experts: int, chosen: int) -> None:
        """With the family's defaults."""
        self._routing = Routing.read(config, experts, chosen, config.value("norm_topk_prob", bool, True))
        self._groups, self._best = (config.value(key, SmallSize, 1) for key in ("n_group", "topk_group"))
        self._factor = config.value("routed_scaling_factor", Positive, 1.0)
        experts, chosen = self._routing.experts, self._routing.chosen
        size, left = divmod(experts, self._groups)
        if left or size < 2 or self._best > self._groups or self._best * size < chosen:
            raise CheckpointError(
                f"{chosen} of {experts} experts cannot be chosen from the best {self._best} "
                f"(topk_group) of {self._groups} (n_group) equal groups of two or more."
            )

    def of_layer(self, weights: Weights, module: str) -> Routing:
        """`module` holds the layer's bias."""
        bias = weights.vector(f"{module}.e_score_correction_bias", self._routing.experts)
        return self._routing._replace(grouping=Grouping(bias, self._groups, self._best, self._factor))


class DeepseekMoeDecoder(Decoder):
    """The first layers are dense, and the others have routed and shared experts.

    A family first gives the config its defaults for the keys that have none here.
    """

    split_by: tuple[str, ...] = (*Decoder.split_by, "moe_expert")

    def __init__(self, config: ModelConfig, weights: Weights, spec: DecoderSpec, experts: int) -> None:
        self.spec, self.routing = spec, SigmoidRouting(config, experts, chosen=8)
        self.expert_size = config.value("moe_intermediate_size", Size)
        self.shared_size = self.expert_size * config.value("n_shared_experts", Count, 1)
        self.is_dense = [*self.dense_layers(config, spec.layers)[: spec.layers], False]
        # The layers after the last are MTP layers.
        self.skipped_tensors = tuple(f"model.layers.{spec.layers + i}.*" for i in range(8))
        super().__init__(weights, spec)

    def dense_layers(self, config: ModelConfig, layers: int) -> list[bool]:
        return [layer < config.value("first_k_dense_replace", Count) for layer in range(layers)]

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mlp:
        if self.is_dense[layer]:
            return super().make_mlp(weights, spec, module, layer)
        module, hidden = f"{module}.mlp", spec.hidden_size
        routing = self.routing.of_layer(weights, f"{module}.gate")
        routed = Moe.of_modules(weights, module, routing, hidden, self.expert_size)
        if not self.shared_size:
            return routed
        shared = GatedMlp(weights, f"{module}.shared_experts", hidden, self.shared_size, bias=False)
        return SharedExpertMoe(routed, shared)

    def mtp_module(self, weights: Weights) -> MtpModule:
        spec, layer = replace(self.spec, windows=(*self.spec.windows, None)), self.spec.layers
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

        return MtpModule(spec.hidden_size, self.forward, self.logits, predict, self.logits)
