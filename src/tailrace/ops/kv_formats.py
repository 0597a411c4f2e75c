"""Whether a KV cache's format can hold keys or values of a given size."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Magnitudes: TypeAlias = NDArray[np.float64]

NARROW_FORMATS = ("float16", "int8", "fp8")
"""The others have the range of float32."""

FLOAT16_LARGEST = 65504
# Below 2^-14, float16's numbers are this far apart however small they are.
FLOAT16_STEP = 2.0**-24
INT8_GROUP = 32
# In int8 and fp8, a channel that is so much smaller than the largest that shares its scale is lost.
_LOST_BELOW = {"int8": 2.0**-10, "fp8": 2.0**-15}
# The error that is allowed, as a share of the result. It is about what each format's rounding costs anyway.
_TOLERANCE = {"float16": 2.0**-12, "int8": 2.0**-4, "fp8": 2.0**-4}


class Sizes(NamedTuple):
    """The magnitudes in each column of a tensor."""

    typical: Magnitudes
    largest: Magnitudes


def why_unfit(format: str, sizes: Sizes, head_dim: int, effect: Callable[[Magnitudes], float]) -> str | None:
    """The reason, to follow "the keys" or "the values", or None if they fit.

    `effect` gives the size of what columns of some magnitudes add to attention's result. It tells a dead
    channel, which may be lost, from a tiny one that is scaled up again. It is called only if some are tiny.
    """
    typical, largest = sizes
    if format not in NARROW_FORMATS:
        return None
    if format == "float16":
        if largest.max() > FLOAT16_LARGEST:
            return f"can reach {largest.max():.2g}, and float16 ends at {FLOAT16_LARGEST}"
        error, reason = np.minimum(typical, FLOAT16_STEP), "are too small for float16"
    else:
        heads, group = typical.reshape(-1, head_dim), INT8_GROUP if format == "int8" else head_dim
        tops = np.maximum.reduceat(heads, range(0, head_dim, group), axis=1).repeat(group, axis=1)
        error = np.where(heads < tops[:, :head_dim] * _LOST_BELOW[format], heads, 0).ravel()
        reason = f"have channels that differ too much in size to share a scale in {format}"
    tolerance = _TOLERANCE[format]
    if (error > tolerance * typical).any() and effect(error) > tolerance * effect(typical):
        return reason
    return None


def effect_on_scores(queries: Magnitudes, keys: Magnitudes, head_dim: int) -> float:
    """Each head of the keys meets a run of the queries' heads."""
    keys = keys.reshape(-1, 1, head_dim)
    return float(np.sqrt(np.square(queries.reshape(len(keys), -1, head_dim) * keys).sum()))
