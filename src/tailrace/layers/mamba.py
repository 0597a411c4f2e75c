"""Mamba-2: a state space layer, whose recurrent state is one matrix for each head."""

import math
from itertools import accumulate
from typing import Literal

import numpy as np

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder_spec import DecoderSpec, SmallSize
from tailrace.layers.delta_net import read_taps
from tailrace.layers.shard import scaled
from tailrace.layers.weights import Cut, Weights
from tailrace.ops import Ops, Tensor, Vector
from tailrace.ops.interface import Floats, StateSpace

# JSON has no infinity, so transformers writes this object in its place.
_Infinity = dict[Literal["__float__"], Literal["Infinity"]]


class Mamba2:
    """The heads of a group share B, C and a norm, so tensor parallelism shards whole groups."""

    def __init__(self, weights: Weights, module: str, spec: DecoderSpec, config: ModelConfig) -> None:
        """The config has the family's defaults."""
        heads, head_dim, groups, state, taps = (
            config.value(key, SmallSize)
            for key in ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
        )
        if heads % groups:
            raise CheckpointError(f"mamba_num_heads ({heads}) is no multiple of n_groups ({groups}).")
        self.owner, self.ranks, self.epsilon = module, weights.shard.tensor, spec.epsilon
        own = self.ranks.part(groups, "groups of Mamba heads")
        own_heads, inner = scaled(own, heads // groups), heads * head_dim
        self.group_width = inner // groups
        own_inner = scaled(own, self.group_width)

        def runs(*widths: int) -> list[range]:
            """This rank's share of parts that lie side by side. Each has this width for each group."""
            starts = accumulate((groups * width for width in widths), initial=0)
            return [scaled(own, width, start) for width, start in zip(widths, starts, strict=False)]

        def own_values(name: str, size: int, *held: range) -> Floats:
            values = weights.values(f"{module}.{name}", size)
            return np.concatenate([values[run.start : run.stop] for run in held])

        # The projection is [z | x | B | C | dt], and the convolution covers [x | B | C].
        convolved, channels = runs(self.group_width, state, state), inner + 2 * groups * state
        rows = runs(self.group_width, self.group_width, state, state, heads // groups)
        self.convolved_widths = list(map(len, convolved))
        self.widths = [len(own_inner), sum(self.convolved_widths), len(own_heads)]
        bias = config.value("use_bias", bool, False)
        self.input = weights.matrix(
            {f"{module}.in_proj": inner + channels + heads}, spec.hidden_size, bias=bias, cut=Cut(rows)
        )
        self.taps = read_taps(weights, f"{module}.conv1d", channels, taps, convolved)
        self.conv_bias: Vector | None = None
        if config.value("use_conv_bias", bool, True):
            self.conv_bias = weights.constant(own_values("conv1d.bias", channels, *convolved))
        log_rates, biases, skips = (own_values(name, heads, own_heads) for name in ("A_log", "dt_bias", "D"))
        rates, biases, skips = map(weights.constant, (np.exp(log_rates), biases, skips))
        self.space = StateSpace(rates, biases, skips, len(own), _read_step_limits(config))
        self.norm = weights.constant(own_values("norm.weight", inner, own_inner))
        self.output = weights.matrix(
            {f"{module}.out_proj": spec.hidden_size}, inner, bias=bias, cut=Cut(columns=own_inner)
        )

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        z, x, dt = ops.split(ops.linear(x, self.input), self.widths)
        x = ops.convolve(x, self.taps, f"{self.owner}.conv1d", has_silu=True, bias=self.conv_bias)
        x, b, c = ops.split(x, self.convolved_widths)
        y = ops.gated(ops.selective_scan(x, b, c, dt, self.space, self.owner), z, is_silu=True)
        y = ops.rms_norm(y, self.norm, self.epsilon, self.group_width)
        return self.ranks.sum(ops, ops.linear(y, self.output))


def _read_step_limits(config: ModelConfig) -> tuple[float, float]:
    least, most = config.value("time_step_limit", tuple[float, float | _Infinity], (0.0, math.inf))
    most = math.inf if isinstance(most, dict) else most
    if not least <= most:
        raise CheckpointError(f"time_step_limit goes from {least} to {most}, and must not fall.")
    return least, most
