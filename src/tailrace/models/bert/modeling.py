"""BERT, and RoBERTa, which differs only in its first position and in the names of its tensors."""

from typing import Annotated, ClassVar, Literal

import msgspec

from tailrace.checkpoint import ModelConfig
from tailrace.checkpoint.pooling import Mode
from tailrace.errors import CheckpointError
from tailrace.layers.decoder_spec import Size, SmallSize
from tailrace.layers.norm import LayerNorm
from tailrace.layers.weights import Weights
from tailrace.ops import CacheShape, Ops, Tensor


class BertLayer:
    def __init__(
        self, weights: Weights, module: str, hidden: int, inner: int, heads: int, epsilon: float
    ) -> None:
        self.hidden = hidden
        self.scale = (hidden // heads) ** -0.5
        projections = {f"{module}.attention.self.{name}": hidden for name in ("query", "key", "value")}
        # A special token's row has a channel 100 times the size of the rest, which 8-bit activations blur.
        # Half of q8_0's error then comes through the value projection, so that one is not quantized.
        value, self.value = f"{module}.attention.self.value", None
        if weights.quantizes(f"{value}.weight"):
            self.value = weights.matrix({value: projections.pop(value)}, hidden, bias=True, exact=True)
        self.projections = weights.matrix(projections, hidden, bias=True)
        self.output = weights.matrix({f"{module}.attention.output.dense": hidden}, hidden, bias=True)
        self.attention_norm = LayerNorm(weights, f"{module}.attention.output.LayerNorm", hidden, epsilon)
        self.up = weights.matrix({f"{module}.intermediate.dense": inner}, hidden, bias=True)
        self.down = weights.matrix({f"{module}.output.dense": hidden}, inner, bias=True)
        self.mlp_norm = LayerNorm(weights, f"{module}.output.LayerNorm", hidden, epsilon)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        if self.value is None:
            q, k, v = ops.split(ops.linear(x, self.projections), [self.hidden] * 3)
        else:
            q, k = ops.split(ops.linear(x, self.projections), [self.hidden] * 2)
            v = ops.linear(x, self.value)
        attended = ops.linear(ops.full_attention(q, k, v, self.scale), self.output)
        x = self.attention_norm(ops, ops.add(x, attended))
        return self.mlp_norm(ops, ops.add(x, ops.linear(ops.gelu(ops.linear(x, self.up)), self.down)))


class Bert:
    task: ClassVar[Literal["embed", "rerank"]] = "embed"
    skipped_tensors: ClassVar[tuple[str, ...]] = ("*embeddings.*_ids", "*pooler.*", "cls.*", "lm_head.*")
    pooling_mode: Mode = "mean"

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.vocab_size = config.value("vocab_size", Size)
        self.hidden_size = self.query_width = hidden = config.value("hidden_size", Size)
        self.is_roberta = not config.architecture.startswith("Bert")
        positions = config.value("max_position_embeddings", Size, 512)
        # RoBERTa counts positions from the one after the padding token's id.
        padding = Annotated[int, msgspec.Meta(ge=-1, lt=positions - 1)]
        first = config.value("pad_token_id", padding, 1) + 1 if self.is_roberta else 0
        self.default_context = self.longest_context = positions - first
        self.token_types = config.value("type_vocab_size", SmallSize, 2)
        heads, inner = config.value("num_attention_heads", SmallSize), config.value("intermediate_size", Size)
        epsilon = config.value("layer_norm_eps", Annotated[float, msgspec.Meta(ge=0, le=1)], 1e-12)
        if hidden % heads:
            raise CheckpointError(f"hidden_size ({hidden}) is no multiple of num_attention_heads ({heads}).")
        self.cache_shape = CacheShape(1, heads, hidden // heads)

        root = "roberta." if self.is_roberta else "bert."
        self.root = root if f"{root}embeddings.word_embeddings.weight" in weights else ""
        tables = f"{self.root}embeddings"
        self.words = weights.matrix({f"{tables}.word_embeddings": self.vocab_size}, hidden)
        self.positions = weights.constant(
            weights.values(f"{tables}.position_embeddings.weight", positions, hidden)[first:]
        )
        self.types = weights.vector(f"{tables}.token_type_embeddings.weight", self.token_types, hidden)
        self.norm = LayerNorm(weights, f"{tables}.LayerNorm", hidden, epsilon)
        self.layers = [
            BertLayer(weights, f"{self.root}encoder.layer.{layer}", hidden, inner, heads, epsilon)
            for layer in range(config.value("num_hidden_layers", SmallSize))
        ]

    def embed(self, ops: Ops) -> Tensor:
        x = ops.add(ops.embedding(self.words), ops.type_embedding(self.types))
        return self.norm(ops, ops.add(x, ops.position_embedding(self.positions)))

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(ops, x)
        return x


class BertReranker(Bert):
    task = "rerank"
    pooling_mode = "cls"

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        dense, output = f"{self.root}pooler.dense", "classifier"
        if self.is_roberta:
            dense, output = "classifier.dense", "classifier.out_proj"
        self.dense = weights.matrix({dense: self.hidden_size}, self.hidden_size, bias=True)
        self.classifier = weights.matrix({output: 1}, self.hidden_size, bias=True)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(ops.tanh(ops.linear(hidden, self.dense)), self.classifier)
