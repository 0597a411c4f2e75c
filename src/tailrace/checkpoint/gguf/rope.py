"""GGUF's RoPE keys, turned into transformers' `rope_parameters`."""

import math
from typing import Annotated, Any

from msgspec import Meta

from tailrace.checkpoint.gguf.keys import Keys, Positive, ZeroIfUnset
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError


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
    own = 1 + 0.1 * math.log(max(factor, 1))
    stated = metadata.value(f"{scaling}.yarn_attn_factor", Positive | None, None)
    # The converter writes two keys of config.json here. `attention_factor` replaces YaRN's own factor.
    # `attn_factor` is unknown to transformers, and multiplies that factor in other servers. It can be told
    # only by a value that cancels the factor exactly, as DeepSeek-R1-0528-Qwen3-8B's does.
    if stated is not None and own != 1 and math.isclose(stated * own, 1, rel_tol=1e-6):
        stated = None
    # GGUF's own `attn_factor` multiplies whichever of the two holds.
    if stated is not None or magnitude != 1:
        parameters["attention_factor"] = magnitude * (stated or own)
    return parameters


def read_divisors(tensor: TensorRef, pairs: int) -> list[float]:
    divisors: list[float] = tensor.read().tolist() if tensor.shape == (pairs,) else []
    if not divisors or not all(0 < divisor < math.inf for divisor in divisors):
        raise CheckpointError(f"Tensor {tensor.name!r} in {tensor.path} must hold {pairs} positive numbers.")
    return divisors
