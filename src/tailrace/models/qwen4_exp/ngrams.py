from typing import Annotated

import msgspec

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder_spec import DecoderSpec, Size, SmallSize
from tailrace.layers.delta_net import read_taps
from tailrace.layers.weights import Weights
from tailrace.models.qwen4_exp.streams import stream_norm
from tailrace.ops import NgramHash, Ops, Tensor


class Ngrams:
    """Adds what a hashed table has for the last few tokens, to each stream as far as it agrees."""

    def __init__(
        self, weights: Weights, module: str, spec: DecoderSpec, config: ModelConfig, streams: int
    ) -> None:
        self.owner, self.streams = module, streams
        self.length = config.value("ngram_size", Annotated[int, msgspec.Meta(ge=2, le=16)], 3)
        heads = (self.length - 1) * config.value("heads_per_ngram", SmallSize, 8)
        width = config.value("ple_embed_dim", Size | None, None) or spec.hidden_size
        if width % heads:
            raise CheckpointError(f"ple_embed_dim ({width}) is no multiple of the {heads} n-gram heads.")
        ends = config.value("eos_token_id", int | Annotated[list[int], msgspec.Meta(min_length=1)])
        embedding = f"{module}.ple_embedding"
        self.hash = NgramHash(
            weights.integers(f"{embedding}.layer_multipliers", self.length),
            weights.integers(f"{embedding}.ngram_heads_vocab_sizes", heads),
            weights.integers(f"{embedding}.ngram_heads_offsets", heads),
            ends if isinstance(ends, int) else ends[0],
        )
        multipliers, sizes, offsets, boundary = self.hash
        largest_id = max(spec.vocab_size - 1, boundary)
        if (
            min(sizes) < 1
            or min(*multipliers, *offsets, boundary) < 0
            or max(multipliers) * largest_id >= 2**63
        ):
            raise CheckpointError(f"The hash of {embedding!r} has a number that is out of range.")
        rows = max(
            heads * config.value("ngram_vocab_size_base", Size, 20_000_000), *map(int.__add__, sizes, offsets)
        )
        self.table = weights.table(f"{embedding}.ngram_embedding", rows, width // heads)
        self.widths = [streams * spec.hidden_size, spec.hidden_size]
        self.input = weights.matrix(
            {f"{module}.key_proj": self.widths[0], f"{module}.value_proj": self.widths[1]}, width
        )
        self.key_norm, self.query_norm, self.norm = (
            stream_norm(weights, f"{module}.norm_{name}", spec, streams) for name in ("key", "query", "conv")
        )
        taps = config.value("ple_conv_kernel_size", SmallSize, 4)
        self.taps = read_taps(weights, f"{module}.conv1d", self.widths[0], taps)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        key, value = ops.split(
            ops.linear(ops.ngram_embedding(self.table, self.hash), self.input), self.widths
        )
        taken = ops.spread(
            value, ops.agreement(self.key_norm(ops, key), self.query_norm(ops, x), self.streams)
        )
        nearby = ops.convolve(self.norm(ops, taken), self.taps, self.owner, self.length, has_silu=True)
        return ops.add(x, ops.add(taken, nearby))
