from typing import ClassVar

from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import DecoderSpec, Size, read_spec
from tailrace.layers.mlp import GatedMlp
from tailrace.layers.weights import Weights
from tailrace.models.phi3.routing import rotated_share, short_context, with_plain_rope


class Phi3(Decoder):
    """Llama with fused projections. With LongRoPE, its context ends where the short factors do."""

    skipped_tensors = ()
    is_long: ClassVar[bool] = False

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        plain = with_plain_rope(config, self.is_long).with_defaults(rms_norm_eps=1e-5)
        window, share = config.value("sliding_window", Size | None, None), rotated_share(config)
        super().__init__(
            weights, read_spec(plain, max_positions=4096, window=window, rotated_share=share, fused_qkv=True)
        )
        if not self.is_long and (short := short_context(config)) is not None:
            self.default_context = self.longest_context = min(short, self.default_context)

    def make_mlp(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> GatedMlp:
        sizes = spec.hidden_size, spec.intermediate_size
        return GatedMlp(weights, f"{module}.mlp", *sizes, bias=False, names=("gate_up_proj", "down_proj"))


class LongPhi3(Phi3):
    """The long factors at every length, so that no key in the cache ever has to change."""

    is_long = True
