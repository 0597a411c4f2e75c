from typing import Annotated

import msgspec
import numpy as np

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder_spec import DecoderSpec, SmallSize
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, RowLayout, Tensor


class SparseAttention:
    """Gated attention over the groups of tokens that a small indexer chooses."""

    def __init__(self, weights: Weights, module: str, spec: DecoderSpec, config: ModelConfig) -> None:
        self.owner, size = module, spec.head_dim
        index_heads, self.index_dim = (
            config.value(f"indexer_{key}", SmallSize) for key in ("n_heads", "head_dim")
        )
        self.group = config.value("indexer_compress_ratio", Annotated[int, msgspec.Meta(ge=1, le=256)])
        self.budget = config.value("indexer_budget", Annotated[int, msgspec.Meta(ge=1, le=2**16)])
        rotated = 2 * len(spec.rotary.frequencies)
        if self.budget % self.group or self.index_dim < rotated:
            raise CheckpointError(
                "indexer_budget must be a multiple of indexer_compress_ratio, and indexer_head_dim must hold "
                f"RoPE's {rotated} dimensions."
            )
        keys, queries = spec.kv_heads * size, spec.heads * size
        self.layout = RowLayout(spec.kv_heads, size, keys, size)
        self.widths = [queries, queries, keys, keys, index_heads * self.index_dim, self.index_dim]
        # Each head's query is stored beside its gate.
        both = weights.tensor(f"{module}.q_proj.weight", 2 * queries, spec.hidden_size)
        parts = [
            both.rows(at, at + size) for first in (0, size) for at in range(first, 2 * queries, 2 * size)
        ]
        indexer = {"indexer.index_qk_proj": sum(self.widths[-2:])}
        if f"{module}.indexer.q_proj.weight" in weights:  # As GGUF has it.
            indexer = {"indexer.q_proj": self.widths[-2], "indexer.k_proj": self.widths[-1]}
        for name, rows in {"k_proj": keys, "v_proj": keys, **indexer}.items():
            parts.append(weights.tensor(f"{module}.{name}.weight", rows, spec.hidden_size))
        self.input = weights.matrix_of(parts)
        self.norms = [spec.norm(weights, f"{module}.{name}_norm", size) for name in "qk"]
        self.index_norms = [
            spec.norm(weights, f"{module}.indexer.{name}_layernorm", self.index_dim) for name in "qk"
        ]
        # A group's key is the mean of its tokens', at the angles of its first.
        self.mean = weights.constant(np.full((self.group, self.index_dim), 1 / self.group, np.float32))
        self.first = weights.constant(np.eye(self.group, 1, dtype=np.float32).repeat(rotated, axis=1))
        self.output = weights.matrix({f"{module}.o_proj": spec.hidden_size}, queries)

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        q, gate, k, v, index_q, index_k = ops.split(ops.linear(x, self.input), self.widths)
        chosen = self._choose(ops, index_q, index_k, angles)
        size = self.layout.key_width
        q, k = (
            ops.rope(norm(ops, each), angles, size) for norm, each in zip(self.norms, (q, k), strict=True)
        )
        attended = ops.row_attention(q, ops.concatenate(k, v), self.layout, self.owner, size**-0.5, chosen)
        return ops.linear(ops.gated(attended, gate), self.output)

    def _choose(self, ops: Ops, q: Tensor, k: Tensor, angles: Tensor) -> Tensor:
        owner, (query_norm, key_norm) = f"{self.owner}.indexer", self.index_norms
        q = ops.rope(query_norm(ops, q), angles, self.index_dim)
        k = key_norm(ops, ops.convolve(k, self.mean, f"{owner}.keys"))
        k = ops.rope(k, ops.convolve(angles, self.first, f"{owner}.angles"), self.index_dim)
        return ops.choose_positions(q, k, None, owner, self.budget, self.group)
