"""Finds the layers whose weights are too large or too small to be converted to a narrower format.

A checkpoint computes the same thing if one matrix is multiplied by 2^20 and the next is divided by it. But
float16 cannot hold both, and neither can the float16 scales of integer formats. Ordinary models have tiny
weights too, in dead channels. Those matter only if something huge makes up for them, so it is the huge ones
that are looked for, and their whole layer keeps its precision.
"""

import logging
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tailrace.checkpoint.tensor import FLOAT_FORMATS, ExpandingRef, TensorRef, as_floats
from tailrace.config import LlmArgs

logger = logging.getLogger(__name__)

HUGE_IN_MATRIX = 2.0**8
HUGE_IN_VECTOR = 2.0**13
# A norm that follows a matrix can scale it back up, so a tiny matrix need not come with a huge weight.
TINY_MATRIX = 2.0**-12

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 4, 8
# A matrix with more rows is an embedding or lm_head, whose rows are tokens rather than channels.
_MOST_CHANNELS = 2**15
_INDEX = re.compile(r"\.[0-9]+\.")


@dataclass(frozen=True)
class ExtremeLayers:
    """`name in layers` tells whether the tensor of that name is in one of them."""

    causes: tuple[str, ...] = ()
    """For each layer, the name of a tensor with extreme weights."""

    def __contains__(self, name: object) -> bool:
        return any(_layer_of(cause) == _layer_of(str(name)) for cause in self.causes)

    @property
    def reason(self) -> str | None:
        """None if there are no such layers."""
        return f"the weights of {self.causes[0]!r} are extremely large or small" if self.causes else None


def extreme_layers(largest: Iterable[tuple[str, int, float]]) -> ExtremeLayers:
    """From each tensor's name, number of axes and largest magnitude."""
    causes = {}
    for name, axes, magnitude in largest:
        is_expert = len(_INDEX.findall(name)) > 1  # A whole expert may be dead.
        is_tiny = axes == 2 and not is_expert and 0 < magnitude < TINY_MATRIX
        if is_tiny or (HUGE_IN_MATRIX if axes > 1 else HUGE_IN_VECTOR) < magnitude < math.inf:
            causes[_layer_of(name)] = name
    for name in causes.values():
        logger.info("The layer of %a keeps its precision, since these weights are extreme", name)
    return ExtremeLayers(tuple(causes.values()))


def find_extreme_layers(tensors: Iterable[TensorRef], args: LlmArgs) -> ExtremeLayers:
    """Reads nothing unless an option narrows the weights, or their own format has to be expanded."""
    tensors = list(tensors)
    if not narrows_weights(args) and not any(isinstance(tensor, ExpandingRef) for tensor in tensors):
        return ExtremeLayers()
    return extreme_layers((tensor.name, len(tensor.shape), _largest(tensor)) for tensor in tensors)


def narrows_weights(args: LlmArgs) -> bool:
    return args.quantization is not None or args.dtype == "float16"


def _layer_of(name: str) -> str:
    """All tensors outside the numbered layers count as one layer."""
    index = _INDEX.search(name)
    return name[: index.end()] if index else ""


def _largest(tensor: TensorRef) -> float:
    """Samples a few rows and columns, which is enough to find any channel that is scaled as a whole."""
    from tailrace.checkpoint.quantized.fp4 import Nvfp4Ref
    from tailrace.checkpoint.quantized.fp8 import BlockFp8Ref, Fp8Ref
    from tailrace.checkpoint.quantized.raw import mapped
    from tailrace.checkpoint.quantized.stacks import StackRef

    if isinstance(tensor, StackRef):
        return max(map(_largest, tensor.experts))
    if isinstance(tensor, Fp8Ref | BlockFp8Ref | Nvfp4Ref):
        return tensor.largest()
    tensor = getattr(tensor, "base", tensor)  # An adapter that is merged into it changes its size little.
    if tensor.dtype not in FLOAT_FORMATS or tensor.is_derived or not tensor.nbytes:
        return 0  # Integer formats already have float16 scales.
    if len(tensor.shape) < 2 or type(tensor) is not TensorRef:
        return float(np.abs(tensor.read()).max())
    rows = mapped(tensor, "u4" if tensor.dtype == "float32" else "u2").reshape(-1, tensor.shape[-1])
    samples = [rows[:: -(-len(rows) // _SAMPLED_ROWS)].ravel()]
    if tensor.shape[-2] <= _MOST_CHANNELS and ".shard_" not in tensor.name:
        samples.append(rows[:, :_SAMPLED_COLUMNS].ravel())
    return float(np.abs(as_floats(np.concatenate(samples).view(np.uint8), tensor.dtype)).max())
