from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder_spec import SmallSize
from tailrace.layers.mla import MlaDecoder
from tailrace.layers.weights import Weights


class DeepseekV3(MlaDecoder):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        config = config.with_defaults(
            qk_nope_head_dim=128, v_head_dim=128, n_group=8, topk_group=4, max_position_embeddings=4096
        )
        query_rank = config.value("q_lora_rank", SmallSize | None, 1536)
        super().__init__(
            config, weights, query_rank, bool(config.value("rope_interleave", bool | None, True))
        )
