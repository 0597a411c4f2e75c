from typing import Annotated, Literal

import msgspec

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder import Mixer
from tailrace.layers.decoder_spec import DecoderSpec, Size, SmallSize
from tailrace.layers.mla import MlaAttention, MlaDecoder
from tailrace.layers.norm import LayerNorm
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


class Indexer:
    """Scores every earlier token with a few small heads, so that attention reads only the best."""

    def __init__(
        self, weights: Weights, module: str, spec: DecoderSpec, config: ModelConfig, query_rank: int
    ) -> None:
        heads = config.value("index_n_heads", SmallSize, 32)
        self.head_dim = config.value("index_head_dim", SmallSize, 128)
        if self.head_dim < spec.head_dim:
            raise CheckpointError(
                f"index_head_dim ({self.head_dim}) is below qk_rope_head_dim ({spec.head_dim})."
            )
        self.owner = module
        self.budget = config.value("index_topk", Annotated[int, msgspec.Meta(ge=1, le=2**16)], 2048)
        self.query = weights.matrix({f"{module}.wq_b": heads * self.head_dim}, query_rank)
        self.key = weights.matrix({f"{module}.wk": self.head_dim}, spec.hidden_size)
        self.key_norm = LayerNorm(weights, f"{module}.k_norm", self.head_dim, 1e-6)
        self.head_weights = weights.matrix({f"{module}.weights_proj": heads}, spec.hidden_size, exact=True)

    def choose(self, ops: Ops, x: Tensor, query_latent: Tensor, angles: Tensor) -> Tensor:
        """Constant positive factors are left out of the scores, since they do not change the top k."""
        q, k = (
            ops.rope(each, angles, self.head_dim, in_pairs=True)
            for each in (ops.linear(query_latent, self.query), self.key_norm(ops, ops.linear(x, self.key)))
        )
        self._chosen = ops.choose_positions(q, k, ops.linear(x, self.head_weights), self.owner, self.budget)
        return self._chosen

    def repeat(self, ops: Ops, x: Tensor, query_latent: Tensor, angles: Tensor) -> Tensor:
        """For the later layers that share this one's choice."""
        return self._chosen


def has_indexer(config: ModelConfig, layers: int) -> list[bool]:
    """Whether each layer has an indexer of its own. Configs state this in three different ways."""
    Kinds = list[Literal["full", "shared"]]
    kinds = config.value("indexer_types", Kinds | None, None) or config.value(
        "index_topk_pattern", Kinds | Annotated[str, msgspec.Meta(pattern="^[FS]*$")] | None, None
    )
    if kinds is None:
        period = config.value("index_topk_freq", Size, 1)
        offset = config.value("index_skip_topk_offset", int, 2)
        return [max(layer - offset + 1, 0) % period == 0 or not layer for layer in range(layers)]
    if len(kinds) < layers or kinds[0] not in ("full", "F"):
        raise CheckpointError(
            f"indexer_types needs an entry for each of {layers} layers, and the first is 'full'."
        )
    return [kind in ("full", "F") for kind in kinds]


class GlmMoeDsa(MlaDecoder):
    """MLA with DeepSeek sparse attention: a token attends only to the positions that an indexer selects."""

    # No pipeline parallelism, because a layer may reuse the positions that an earlier one selected.
    split_by = ("tensor", "moe_expert")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config = config.with_defaults(
            qk_nope_head_dim=192,
            v_head_dim=256,
            n_group=1,
            topk_group=1,
            max_position_embeddings=202752,
            rms_norm_eps=1e-5,
        )
        layers = config.value("num_hidden_layers", SmallSize)
        self.has_indexer = [*has_indexer(config, layers)[:layers], True]  # The last is the MTP layer.
        self.query_rank = config.value("q_lora_rank", SmallSize, 2048)
        super().__init__(config, weights, self.query_rank, in_pairs=True)

    def dense_layers(self, config: ModelConfig, layers: int) -> list[bool]:
        kinds = config.value("mlp_layer_types", list[Literal["dense", "sparse"]] | None, None)
        if kinds is None:
            return super().dense_layers(config, layers)
        if len(kinds) < layers:
            raise CheckpointError(f"mlp_layer_types has {len(kinds)} entries for {layers} layers.")
        return [kind == "dense" for kind in kinds]

    def make_attention(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mixer:
        if self.has_indexer[layer]:
            self.indexer = Indexer(weights, f"{module}.self_attn.indexer", spec, self.config, self.query_rank)
        choose = self.indexer.choose if self.has_indexer[layer] else self.indexer.repeat
        return MlaAttention(weights, f"{module}.self_attn", spec, self.shape, choose)
