from typing import Literal

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder import Mixer
from tailrace.layers.decoder_spec import DecoderSpec, SmallSize
from tailrace.layers.latent import LatentAttention
from tailrace.layers.latent_decoder import LatentDecoder
from tailrace.layers.weights import Weights
from tailrace.models.glm_moe_dsa.indexer import Indexer, has_indexer


class GlmMoeDsa(LatentDecoder):
    """Latent attention over the positions that an indexer chooses."""

    # No pipeline: a layer may use the positions that an earlier one chose.
    split_by = ("tensor", "moe_expert")

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config = config.with_defaults(
            qk_nope_head_dim=192,
            v_head_dim=256,
            n_group=1,
            topk_group=1,
            max_position_embeddings=202752,
            rms_norm_eps=1e-5,
        )
        layers = config.value("num_hidden_layers", SmallSize)
        self.has_indexer = [*has_indexer(config, layers)[:layers], True]  # The last is the prediction layer.
        self.query_rank = config.value("q_lora_rank", SmallSize, 2048)
        super().__init__(config, weights, self.query_rank, in_pairs=True)

    def dense_layers(self, config: ModelConfig, layers: int) -> list[bool]:
        kinds = config.value("mlp_layer_types", list[Literal["dense", "sparse"]] | None, None)
        if kinds is None:
            return super().dense_layers(config, layers)
        if len(kinds) < layers:
            raise CheckpointError(f"mlp_layer_types has {len(kinds)} entries for {layers} layers.")
        return [kind == "dense" for kind in kinds]

    def make_attention(self, weights: Weights, spec: DecoderSpec, module: str, layer: int) -> Mixer:
        if self.has_indexer[layer]:
            self.indexer = Indexer(weights, f"{module}.self_attn.indexer", spec, self.config, self.query_rank)
        choose = self.indexer.choose if self.has_indexer[layer] else self.indexer.repeat
        return LatentAttention(weights, f"{module}.self_attn", spec, self.shape, choose)
