from collections.abc import Mapping
from typing import ClassVar, Literal

from tailrace.checkpoint import ModelConfig
from tailrace.checkpoint.pooling import Mode
from tailrace.layers.decoder import Decoder
from tailrace.layers.decoder_spec import read_optional_window, read_spec
from tailrace.layers.score_head import ScoreHead
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


class Qwen3(Decoder):
    """Llama with a norm on each query and key head."""

    skipped_tensors: tuple[str, ...] = ()

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        bias = config.value("attention_bias", bool, False)
        features = {"head_norms": True, "qkv_bias": bias, "output_bias": bias, **read_optional_window(config)}
        super().__init__(
            weights,
            read_spec(config, max_positions=32768, kv_heads=32, head_dim=128, **features),
        )


class Qwen3Embedder(Qwen3):
    task: ClassVar[Literal["embed", "rerank"]] = "embed"
    skipped_tensors = ("lm_head.weight",)
    modules: Mapping[str, str] = {"head": ""}  # With a tied head of no name, only the embedding is loaded.
    split_by = ()
    pooling_mode: Mode = "lasttoken"
    token_types = 1

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        if "embed_tokens.weight" in weights:
            weights.add_prefix("model.")
        super().__init__(config.overridden(tie_word_embeddings=True), weights)


class Qwen3Reranker(Qwen3Embedder):
    task = "rerank"

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.score = ScoreHead(config, weights, self.vocab_size, self.hidden_size)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self.score(ops, hidden)
