"""The embedding and the head. All ranks of all stages share them out, so all have each step's logits."""

from tailrace.layers.decoder_spec import DecoderSpec
from tailrace.layers.weights import Cut, Weights
from tailrace.ops import Ops, Tensor

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Tables:
    """A tied checkpoint may hold either, or both; then each is used as it is.

    The embedding is cut by columns, so that every rank can look up every id. A head of its own is cut by
    tokens.
    """

    def __init__(self, weights: Weights, spec: DecoderSpec, embedding: str = EMBEDDING) -> None:
        names = [embedding, HEAD]
        if spec.tied_head:
            names = [name for name in names if f"{name}.weight" in weights] or [embedding]
        self._ranks = ranks = weights.shard.world
        block = weights.block_of(f"{names[0]}.weight")
        self._columns = ranks.parts(spec.hidden_size, "columns of the embedding", block)
        self._tokens = ranks.parts(spec.vocab_size, "tokens")
        cuts = Cut(columns=self._columns[ranks.own]), Cut([self._tokens[ranks.own]])
        tables = [
            weights.matrix({name: spec.vocab_size}, spec.hidden_size, cut=cut)
            for name, cut in zip(names, cuts, strict=False)
        ]
        self.embedding, self.head = tables[0], tables[-1]

    def embed(self, ops: Ops) -> Tensor:
        return self._ranks.join(ops, ops.embedding(self.embedding), self._columns)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        if self.head is not self.embedding:
            return self._ranks.join(ops, ops.linear(hidden, self.head), self._tokens)
        own = ops.split(hidden, list(map(len, self._columns)))[self._ranks.own]
        return self._ranks.sum(ops, ops.linear(own, self.head))
