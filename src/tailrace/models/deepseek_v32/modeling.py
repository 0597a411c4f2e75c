from tailrace.checkpoint import ModelConfig
from tailrace.layers.sparse_mla import SparseMlaDecoder
from tailrace.layers.weights import Weights


class DeepseekV32(SparseMlaDecoder):
    """DeepSeek-V3 with an indexer in every layer."""

    indexer_rotates_in_pairs = False

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        config = config.with_defaults(
            qk_nope_head_dim=128,
            v_head_dim=128,
            n_group=8,
            topk_group=4,
            max_position_embeddings=163840,
            q_lora_rank=1536,
            index_n_heads=64,
        )
        super().__init__(config, weights)
