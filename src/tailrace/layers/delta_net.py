"""The gated delta net: attention's stand-in, whose memory is one matrix for each head."""

from functools import reduce

import numpy as np

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder_spec import DecoderSpec, SmallSize
from tailrace.layers.norm import RmsNorm
from tailrace.layers.weights import Weights
from tailrace.ops import DeltaRule, Ops, Tensor, Vector

UNIT_EPSILON = 1e-6


def read_taps(weights: Weights, module: str, columns: int, taps: int) -> Vector:
    """A convolution of each column by itself, as `Ops.convolve` takes it."""
    return weights.constant(weights.values(f"{module}.weight", columns, 1, taps)[:, 0].T.copy())


class DeltaNet:
    def __init__(
        self, weights: Weights, module: str, spec: DecoderSpec, config: ModelConfig, is_silu: bool
    ) -> None:
        key_heads = config.value("linear_num_key_heads", SmallSize, 16)
        heads = config.value("linear_num_value_heads", SmallSize, 32)
        if heads % key_heads:
            raise CheckpointError(
                f"linear_num_value_heads ({heads}) is no multiple of linear_num_key_heads ({key_heads})."
            )
        key_dim, value_dim = (
            config.value(f"linear_{part}_head_dim", SmallSize, 128) for part in ("key", "value")
        )
        self.owner, self.is_silu = module, is_silu
        self.qkv_widths = [key_heads * key_dim, key_heads * key_dim, heads * value_dim]
        self.widths = [sum(self.qkv_widths), heads * value_dim, heads, heads]
        names = (f"{module}.in_proj_{name}" for name in ("qkv", "z", "a", "b"))
        self.input = weights.matrix(dict(zip(names, self.widths, strict=True)), spec.hidden_size)
        taps = config.value("linear_conv_kernel_dim", SmallSize, 4)
        self.taps = read_taps(weights, f"{module}.conv1d", self.widths[0], taps)
        rates = weights.constant(np.exp(weights.values(f"{module}.A_log", heads)))
        # In GGUF, value head i has key head i % key_heads. Copies of the keys line up with that.
        take_turns = config.value("linear_value_heads_take_turns", bool, False)
        self.copies = heads // key_heads if take_turns else 1
        self.rule = DeltaRule(rates, weights.vector(f"{module}.dt_bias", heads), key_heads * self.copies)
        # An RMS norm with these weights makes a key's length 1, and a query's 1 / sqrt(key_dim).
        self.unit_epsilon = UNIT_EPSILON / key_dim
        self.units = [
            weights.constant(np.full(key_dim, key_dim**power, np.float32)) for power in (-1.0, -0.5)
        ]
        self.norm = RmsNorm(weights, f"{module}.norm", value_dim, spec.epsilon)
        self.output = weights.matrix({f"{module}.out_proj": spec.hidden_size}, heads * value_dim)
        if take_turns:
            weights.bar_adapters(module)

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        qkv, z, a, b = ops.split(ops.linear(x, self.input), self.widths)
        q, k, v = ops.split(
            ops.convolve(qkv, self.taps, f"{self.owner}.conv1d", has_silu=True), self.qkv_widths
        )
        q, k = (
            ops.rms_norm(each, unit, self.unit_epsilon) for each, unit in zip((q, k), self.units, strict=True)
        )
        q, k = (reduce(ops.concatenate, [each] * self.copies) for each in (q, k))
        recalled = ops.delta_rule(q, k, v, a, b, self.rule, self.owner)
        return ops.linear(ops.gated(self.norm(ops, recalled), z, self.is_silu), self.output)
