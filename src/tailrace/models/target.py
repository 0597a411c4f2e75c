"""What a backend needs of a model."""

from typing import ClassVar, Literal, Protocol

from tailrace.checkpoint import ModelConfig
from tailrace.layers.weights import Weights
from tailrace.ops import CacheShape, Ops, Tensor

IMAGE_COLUMNS = (1, 3)
"""A target with a `vision_tower` is `given` each token's image features, then 1 if it has any, and then how
far its time, height and width are from its position."""


class Model(Protocol):
    skipped_tensors: tuple[str, ...]
    """Patterns for the tensors that the family knowingly leaves unused."""

    vocab_size: int
    hidden_size: int
    query_width: int
    default_context: int
    longest_context: int
    cache_shape: CacheShape

    def __init__(self, config: ModelConfig, weights: Weights) -> None: ...

    def embed(self, ops: Ops) -> Tensor: ...

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        """Embeddings to final hidden states."""


class Target(Model, Protocol):
    """A model that generates. If its checkpoints have an MTP layer, `mtp_module(weights)` reads it."""

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor: ...


class EncoderTarget(Model, Protocol):
    """A model that reads whole texts. To rerank, `forward` gives the first token's row a score."""

    task: ClassVar[Literal["embed", "rerank"]]
    token_types: int
