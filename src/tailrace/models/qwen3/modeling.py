from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import read_optional_window, read_spec
from tailrace.layers.weights import Weights


class Qwen3(Decoder):
    """Llama with a norm on each query and key head."""

    skipped_tensors = ()

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        bias = config.value("attention_bias", bool, False)
        features = {"head_norms": True, "qkv_bias": bias, "output_bias": bias, **read_optional_window(config)}
        super().__init__(
            weights, read_spec(config, max_positions=32768, kv_heads=32, head_dim=128, **features)
        )
