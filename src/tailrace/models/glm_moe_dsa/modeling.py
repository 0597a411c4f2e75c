from typing import Annotated, Literal

import msgspec

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder_spec import Size, SmallSize
from tailrace.layers.sparse_mla import SparseMlaDecoder
from tailrace.layers.weights import Weights


def _read_indexers(config: ModelConfig, layers: int) -> list[bool]:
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


class GlmMoeDsa(SparseMlaDecoder):
    """GLM-5 has DeepSeek-V3.2's layers, but several of them may share one indexer."""

    # No pipeline parallelism, because a layer may reuse the positions that an earlier one selected.
    split_by = ("tensor", "moe_expert")
    indexer_rotates_in_pairs = True

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        config = config.with_defaults(
            qk_nope_head_dim=192,
            v_head_dim=256,
            n_group=1,
            topk_group=1,
            max_position_embeddings=202752,
            rms_norm_eps=1e-5,
            q_lora_rank=2048,
            index_n_heads=32,
        )
        layers = config.value("num_hidden_layers", SmallSize)
        self._has_indexer = [*_read_indexers(config, layers)[:layers], True]  # The last is the MTP layer.
        super().__init__(config, weights)

    def has_indexer(self, layer: int) -> bool:
        return self._has_indexer[layer]
