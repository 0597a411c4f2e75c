from typing import Annotated

import msgspec

from tailrace.checkpoint import ModelConfig
from tailrace.checkpoint.pieces import cut_rows
from tailrace.checkpoint.pooling import SCORED_ROWS
from tailrace.errors import CheckpointError
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


class ScoreHead:
    """A decoder reranker's head: a classifier's one logit, or the logit of "yes" less that of "no"."""

    def __init__(self, config: ModelConfig, weights: Weights, vocab_size: int, hidden: int) -> None:
        rows = config.value(SCORED_ROWS, list[Annotated[int, msgspec.Meta(ge=0)]], [])
        if not rows or "score.weight" in weights:
            name, rows = "score.weight", rows or [0]
            size = len(rows)
        else:
            is_tied = config.value("tie_word_embeddings", bool, False) and "lm_head.weight" not in weights
            name, size = "model.embed_tokens.weight" if is_tied else "lm_head.weight", vocab_size
        if max(rows) >= size:
            raise CheckpointError(f"The score is that of token {max(rows)}, but {name!r} has {size} rows.")
        head = weights.tensor(name, size, hidden)
        self.rows = [weights.matrix_of(cut_rows([head], [range(row, row + 1)]), exact=True) for row in rows]

    def __call__(self, ops: Ops, hidden: Tensor) -> Tensor:
        yes, *no = (ops.linear(hidden, row) for row in self.rows)
        return ops.add(yes, ops.scale(no[0], -1.0)) if no else yes
