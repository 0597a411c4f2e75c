"""The metadata under one architecture's prefix, and its RoPE keys in transformers' terms."""

import math
from typing import Annotated, Any, NoReturn

from msgspec import Meta

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

Size = Annotated[int, Meta(ge=1, le=2**30)]
_SizeOrZero = Annotated[int, Meta(ge=0, le=2**30)]
Count = Annotated[int, Meta(ge=0, le=2**14)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
ZeroIfUnset = Annotated[float, Meta(ge=0, le=1e30)]


class Keys:
    def __init__(self, metadata: Settings, architecture: str) -> None:
        self.metadata, self.architecture, self.origin = metadata, architecture, metadata.origin

    def __contains__(self, key: str) -> bool:
        return self.name(key) in self.metadata

    def name(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def value(self, key: str, kind: Any, *default: Any) -> Any:
        return self.metadata.value(self.name(key), kind, *default)

    def size(self, key: str, *default: int) -> int:
        value: int = self.value(key, Size, *default)
        return value

    def count(self, key: str) -> int:
        """0 if it is not set."""
        value: int = self.value(key, Count, 0)
        return value

    def per_layer(self, key: str, layers: int) -> list[int]:
        """A size for each layer, from a list or from one number for all. A layer without that part has 0."""
        sizes: int | list[int] = self.value(key, _SizeOrZero | list[_SizeOrZero])
        return [sizes] * layers if isinstance(sizes, int) else self._first(key, sizes, layers)

    def flags(self, key: str, layers: int) -> list[bool]:
        """One for each layer. Values for the MTP layers may follow."""
        flags = self.value(key, list[bool | Annotated[int, Meta(ge=0, le=1)]])
        return list(map(bool, self._first(key, flags, layers)))

    def _first(self, key: str, values: list[int], layers: int) -> list[int]:
        if len(values) < layers:
            raise CheckpointError(
                f"{self.origin}: {self.name(key)} has {len(values)} entries for {layers} layers."
            )
        return values[:layers]

    def require(self, key: str, *allowed: Any) -> None:
        """If it is set."""
        if key in self and self.metadata[self.name(key)] not in allowed:
            self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        value = self.metadata[self.name(key)]
        raise CheckpointError(
            f"{self.origin} sets {self.name(key)} to {value!r:.100}, which is not implemented."
        )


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
    # 1e30 marks a pair that does not turn, and float32 rounds it up beyond what a config may hold.
    return [min(divisor, 1e30) for divisor in divisors]
