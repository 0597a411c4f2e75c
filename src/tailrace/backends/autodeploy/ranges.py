"""Which narrow formats a transformers model's weights, keys and values do not fit."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from torch import Tensor

from tailrace.checkpoint.extremes import ExtremeLayers, extreme_layers, narrows_weights
from tailrace.config import LlmArgs
from tailrace.ops.kv_ranges import NARROW_FORMATS, Magnitudes, Sizes, effect_on_scores, why_unfit

# How much larger than in a sample of a few tokens the keys and values are allowed to get.
SAMPLE_MARGIN = 32


def extremes_of(parameters: Iterable[tuple[str, Tensor]], args: LlmArgs) -> ExtremeLayers:
    if not narrows_weights(args):
        return ExtremeLayers()
    return extreme_layers(
        (name, tensor.ndim, max(abs(float(end)) for end in tensor.aminmax()))
        for name, tensor in parameters
        if tensor.numel() and tensor.is_floating_point()
    )


def unfit_formats(call: int, q: Tensor, k: Tensor, v: Tensor) -> dict[str, str]:
    """The reason for each, from one call to attention. Its inputs are [1, head, token, dimension]."""
    queries, keys, values = map(_sizes, (q, k, v))

    def on_output(magnitudes: Magnitudes) -> float:
        """The next matrix is not known here, so any channel might be scaled up to matter as much as any."""
        return float(np.linalg.norm(magnitudes[values.typical > 0] / values.typical[values.typical > 0]))

    reasons = {}
    on_scores = partial(effect_on_scores, queries.typical, head_dim=k.shape[3])
    for format in NARROW_FORMATS:
        if reason := why_unfit(format, keys, k.shape[3], on_scores):
            reasons[format] = f"the keys of attention layer {call} {reason}"
        elif reason := why_unfit(format, values, v.shape[3], on_output):
            reasons[format] = f"the values of attention layer {call} {reason}"
    return reasons


def _sizes(heads: Tensor) -> Sizes:
    rows = heads[0].transpose(0, 1).flatten(1).double().abs()
    return Sizes(rows.square().mean(0).sqrt().numpy(), SAMPLE_MARGIN * rows.amax(0).numpy())
