from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder_spec import read_spec
from tailrace.layers.deepseek_moe import DeepseekMoeDecoder
from tailrace.layers.weights import Weights


class Glm4Moe(DeepseekMoeDecoder):
    """GLM-4.5 to GLM-4.7: DeepSeek-V3's experts, with grouped-query attention and partial RoPE."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        config = config.with_defaults(rms_norm_eps=1e-5, first_k_dense_replace=1, moe_intermediate_size=1408)
        spec = read_spec(
            config,
            max_positions=131072,
            kv_heads=8,
            rotated_share=0.5,
            qkv_bias=config.value("attention_bias", bool, False),
            head_norms=config.value("use_qk_norm", bool, False),
        )
        super().__init__(config, weights, spec, experts=128)
