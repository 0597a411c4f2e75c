from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import read_optional_window, read_spec
from tailrace.layers.weights import Weights


class Qwen2(Decoder):
    """Llama with biases on the queries, keys and values."""

    skipped_tensors = ("*.rotary_emb.inv_freq",)

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        spec = read_spec(
            config, max_positions=32768, kv_heads=32, qkv_bias=True, **read_optional_window(config)
        )
        super().__init__(weights, spec)
