"""GGUF's RoPE keys, turned into transformers' `rope_parameters`."""

import logging
import math
from typing import Annotated, Any

from msgspec import Meta

from tailrace.checkpoint.gguf.keys import Keys, Positive, ZeroIfUnset
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

logger = logging.getLogger(__name__)


def rope_parameters(
    keys: Keys, rotated: int, context: int, divisors: TensorRef | None = None
) -> dict[str, Any]:
    """`divisors` is the tensor in which the converter stores Llama 3's scaling."""
    metadata, rope = keys.metadata, keys.name("rope")
    kind = metadata.value(f"{rope}.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise CheckpointError(
            f"{metadata.origin} has RoPE scaling of type {kind!r}; supported: none, linear, yarn."
        )
    factor_key = f"{rope}.scaling.factor" if f"{rope}.scaling.factor" in metadata else f"{rope}.scale_linear"
    factor = 1.0 if kind == "none" else metadata.value(factor_key, ZeroIfUnset, 0) or 1.0
    magnitude = metadata.value(f"{rope}.scaling.attn_factor", Positive, 1.0)
    plain = {"rope_type": "default", "rope_theta": metadata.value(f"{rope}.freq_base", Positive, 10000.0)}
    if kind == "yarn":
        if divisors is not None:
            raise CheckpointError(
                f"{metadata.origin} has YaRN and {divisors.name}, which is not implemented."
            )
        return plain | _yarn(metadata, f"{rope}.scaling", factor, magnitude, context)
    if magnitude != 1:
        raise CheckpointError(
            f"{metadata.origin} sets {rope}.scaling.attn_factor without YaRN, which is not implemented."
        )
    if divisors is not None:
        scaled = [divisor * factor for divisor in read_divisors(divisors, rotated // 2)]
        return plain | {"rope_type": "divisors", "divisors": scaled}
    return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}


def rotated_share(keys: Keys, rotated: int, head_dim: int) -> float:
    """A `partial_rotary_factor` whose product with `head_dim` is not rounded down to less than `rotated`."""
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise CheckpointError(
            f"{keys.origin}: {keys.name('rope.dimension_count')} is {rotated}, "
            f"but must be even and within the heads of {head_dim}."
        )
    return min(math.nextafter(rotated / head_dim, 2), 1)


def _yarn(metadata: Settings, scaling: str, factor: float, magnitude: float, context: int) -> dict[str, Any]:
    original = metadata.value(f"{scaling}.original_context_length", Annotated[int, Meta(ge=0)], 0)
    parameters = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original or context,
    }
    for name, kind in (("beta_fast", Positive), ("beta_slow", Positive), ("truncate", bool)):
        if (key := f"{scaling}.yarn_{name}") in metadata:
            parameters[name] = metadata.value(key, kind)
    # llama.cpp's factor multiplies YaRN's own, where transformers' takes its place.
    if magnitude != 1:
        parameters["attention_factor"] = magnitude * (1 + 0.1 * math.log(max(factor, 1)))
    # The converter writes either of those two kinds under this key, so its meaning is lost.
    if (key := f"{scaling}.yarn_attn_factor") in metadata:
        logger.warning("%s sets %s, which is ignored, as it is by llama.cpp.", metadata.origin, key)
    return parameters


def read_divisors(tensor: TensorRef, pairs: int) -> list[float]:
    divisors: list[float] = tensor.read().tolist() if tensor.shape == (pairs,) else []
    if not divisors or not all(0 < divisor < math.inf for divisor in divisors):
        raise CheckpointError(f"Tensor {tensor.name!r} in {tensor.path} must hold {pairs} positive numbers.")
    return divisors
