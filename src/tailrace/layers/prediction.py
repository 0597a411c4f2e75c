"""A checkpoint's own layer for guessing the token after the next."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tailrace.errors import ConfigError
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor

Stage: TypeAlias = Callable[[Ops, Tensor], Tensor]


class Prediction(NamedTuple):
    """A model cut where its prediction layer reads it. States are `width` wide."""

    width: int
    forward: Stage
    """From embeddings to states. This and `logits` stand in for the model's own."""
    logits: Stage
    predict: Callable[[Ops, Tensor, Tensor], Tensor]
    """From each token's states and the next token's embedding, to states about the token after that."""
    predicted_logits: Stage


def require_layer(weights: Weights, module: str) -> None:
    if f"{module}.weight" not in weights:
        raise ConfigError(f"MTP needs a prediction layer, and the checkpoint has no '{module}.weight'.")
