"""DeepSeek sparse attention (DSA): MLA over only the positions that an indexer selects."""

from typing import Annotated, Literal

import msgspec

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder import Mixer
from tailrace.layers.decoder_spec import DecoderSpec, SmallSize
from tailrace.layers.mla import MlaAttention, MlaDecoder
from tailrace.layers.norm import LayerNorm
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


class Indexer:
    """Scores every earlier token with a few small heads, so that attention reads only the best."""

    def __init__(
        self, weights: Weights, module: str, spec: DecoderSpec, config: ModelConfig, in_pairs: bool
    ) -> None:
        heads, query_rank = (config.value(key, SmallSize) for key in ("index_n_heads", "q_lora_rank"))
        self.head_dim = config.value("index_head_dim", SmallSize, 128)
        if self.head_dim < spec.head_dim:
            raise CheckpointError(
                f"index_head_dim ({self.head_dim}) is below qk_rope_head_dim ({spec.head_dim})."
            )
        self.owner, self.in_pairs = module, in_pairs
        self.budget = config.value("index_topk", Annotated[int, msgspec.Meta(ge=1, le=2**16)], 2048)
        self.query = weights.matrix({f"{module}.wq_b": heads * self.head_dim}, query_rank)
        self.key = weights.matrix({f"{module}.wk": self.head_dim}, spec.hidden_size)
        self.key_norm = LayerNorm(weights, f"{module}.k_norm", self.head_dim, 1e-6)
        self.head_weights = weights.matrix({f"{module}.weights_proj": heads}, spec.hidden_size, exact=True)

    def choose(self, ops: Ops, x: Tensor, query_latent: Tensor, angles: Tensor) -> Tensor:
        """Constant positive factors are left out of the scores, since they do not change the top k."""
        q, k = (
            ops.rope(each, angles, self.head_dim, in_pairs=self.in_pairs)
            for each in (ops.linear(query_latent, self.query), self.key_norm(ops, ops.linear(x, self.key)))
        )
        self._chosen = ops.choose_positions(q, k, ops.linear(x, self.head_weights), self.owner, self.budget)
        return self._chosen

    def repeat(self, ops: Ops, x: Tensor, query_latent: Tensor, angles: Tensor) -> Tensor:
        """For the later layers that share this one's choice."""
        return self._chosen


class SparseMlaDecoder(MlaDecoder):
    indexer_rotates_in_pairs: bool

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config
        super().__init__(config, weights, config.value("q_lora_rank", SmallSize), in_pairs=True)

    def has_indexer(self, layer: int) -> bool:
        """A layer that has none reuses the positions of the last layer that has one."""
        return True

    def dense_layers(self, config: ModelConfig, layers: int) -> list[bool]:
        kinds = config.value("mlp_layer_types", list[Literal["dense", "sparse"]] | None, None)
        if kinds is None:
            return super().dense_layers(config, layers)
        if len(kinds) < layers:
            raise CheckpointError(f"mlp_layer_types has {len(kinds)} entries for {layers} layers.")
        return [kind == "dense" for kind in kinds]

    def make_attention(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mixer:
        module = f"{module}.self_attn"
        if not self.has_indexer(layer):
            return MlaAttention(weights, module, spec, self.shape, self.indexer.repeat)
        self.indexer: Indexer = Indexer(
            weights, f"{module}.indexer", spec, self.config, self.indexer_rotates_in_pairs
        )
        return MlaAttention(weights, module, spec, self.shape, self.indexer.choose)
