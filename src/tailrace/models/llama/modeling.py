from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import read_spec
from tailrace.layers.weights import Weights


class Llama(Decoder):
    # Older checkpoints saved RoPE tables that follow from the config.
    skipped_tensors = ("*.rotary_emb.inv_freq", "*.rotary_emb.cos_cached", "*.rotary_emb.sin_cached")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        bias = config.value("attention_bias", bool, False)
        mlp_bias = config.value("mlp_bias", bool, False)
        spec = read_spec(config, max_positions=2048, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias)
        super().__init__(weights, spec)
