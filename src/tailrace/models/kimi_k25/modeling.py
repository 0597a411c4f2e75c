from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder_spec import SmallSize
from tailrace.layers.mla import MlaDecoder
from tailrace.layers.weights import Weights
from tailrace.models.wrapper import TOWER_TENSORS, image_inputs, text_config, text_modules


class KimiK25(MlaDecoder):
    """DeepSeek-V3's decoder beside a vision tower."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        text = text_config(config).with_defaults(
            qk_nope_head_dim=128, v_head_dim=128, n_group=8, topk_group=4, max_position_embeddings=4096
        )
        query_rank = text.value("q_lora_rank", SmallSize | None, 1536)
        in_pairs = bool(text.value("rope_interleave", bool | None, True))
        self.modules = text_modules(config, weights)
        super().__init__(text, weights, query_rank, in_pairs)
        self.skipped_tensors += TOWER_TENSORS
        self.images = image_inputs(config, weights, self.spec, 163605)
