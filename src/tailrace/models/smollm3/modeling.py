from dataclasses import replace

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import Size, read_spec
from tailrace.layers.weights import Weights


class SmolLM3(Decoder):
    """Llama with some layers that have no position encoding (NoPE)."""

    skipped_tensors = ()

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        config = config.with_defaults(rope_theta=2e6, tie_word_embeddings=True)
        bias, mlp_bias = (config.value(key, bool, False) for key in ("attention_bias", "mlp_bias"))
        biases = {"qkv_bias": bias, "output_bias": bias, "mlp_bias": mlp_bias}
        window = None
        if config.value("use_sliding_window", bool, False):
            window = config.value("sliding_window", Size | None, None)
        spec = read_spec(config, max_positions=32768, kv_heads=4, window=window, **biases)
        spec = replace(spec, nope_layers=_read_nope_layers(config, spec.layers))
        if config.get("layer_types") is None:
            windows = tuple(window if layer in spec.nope_layers else None for layer in range(spec.layers))
            spec = replace(spec, windows=windows)
        super().__init__(weights, spec)


def _read_nope_layers(config: ModelConfig, layers: int) -> frozenset[int]:
    # Despite its name, this list has a 1 for each layer that uses RoPE.
    uses_rope = config.value("no_rope_layers", list[int | bool] | None, None)
    if uses_rope is None:
        interval = config.value("no_rope_layer_interval", Size, 4)
        return frozenset(range(interval - 1, layers, interval))
    if len(uses_rope) < layers:
        raise CheckpointError(f"no_rope_layers has {len(uses_rope)} entries for {layers} layers.")
    return frozenset(layer for layer in range(layers) if not uses_rope[layer])
