from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import Size, read_spec
from tailrace.layers.weights import Weights


class Mistral(Decoder):
    """Llama with a sliding window."""

    skipped_tensors = ("*.rotary_emb.inv_freq",)

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        window = config.value("sliding_window", Size | None, 4096)
        super().__init__(weights, read_spec(config, max_positions=131072, kv_heads=8, window=window))
