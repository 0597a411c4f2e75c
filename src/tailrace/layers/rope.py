"""Rotary position frequencies, from a config as any version of transformers writes it."""

import math
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint import ModelConfig, Settings
from tailrace.conversion import convert
from tailrace.errors import CheckpointError
from tailrace.ops.interface import Floats

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
Frequencies = NDArray[np.float64]


class Rotary(NamedTuple):
    frequencies: Floats
    scale: float
    """Multiplies the cosines and sines."""
    reach: int
    """The longest context that the scaling is made for; 0 if it says nothing."""


class Plain(msgspec.Struct, tag_field="rope_type", tag="default", kw_only=True, forbid_unknown_fields=True):
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)]
    original_max_position_embeddings: Positive

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        return frequencies

    def scale(self) -> float:
        return 1.0

    def reach(self) -> float:
        return 0


class Linear(Plain, tag="linear", kw_only=True):
    factor: Positive

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        return self._blend(frequencies, 0.0)

    def reach(self) -> float:
        return self.original_max_position_embeddings * self.factor

    def _blend(self, frequencies: Frequencies, kept: Frequencies | float) -> Frequencies:
        """Slows each frequency by the factor, except for its `kept` share."""
        return frequencies * (kept + (1 - kept) / self.factor)


class Llama3(Linear, tag="llama3", kw_only=True):
    low_freq_factor: Positive
    high_freq_factor: Positive

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        return self._blend(
            frequencies, np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        )

    def reach(self) -> float:
        return 0

    def __post_init__(self) -> None:
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor is below low_freq_factor")


class Yarn(Linear, tag="yarn", kw_only=True):
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = 0
    mscale_all_dim: float = 0
    finetuned: bool = True
    """Older checkpoints carry it; it has no effect."""

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        pairs = len(frequencies)

        def pair_that_turns(times: float) -> float:
            return pairs * math.log(
                self.original_max_position_embeddings / (2 * math.pi * times), self.rope_theta
            )

        low, high = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return self._blend(frequencies, 1 - np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1))

    def scale(self) -> float:
        def growth(rate: float) -> float:
            return 1 + 0.1 * rate * math.log(max(self.factor, 1))

        if self.attention_factor is not None:
            return self.attention_factor
        return (
            growth(self.mscale) / growth(self.mscale_all_dim)
            if self.mscale and self.mscale_all_dim
            else growth(1)
        )


class Divisors(Plain, tag="divisors", kw_only=True):
    """How GGUF keeps Llama 3's scaling, and Phi-3 its own: worked out for each frequency."""

    divisors: list[Positive]
    attention_factor: Positive = 1

    def scale(self) -> float:
        return self.attention_factor

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        if len(self.divisors) != len(frequencies):
            raise CheckpointError(
                f"RoPE has {len(frequencies)} frequencies, but {len(self.divisors)} divisors."
            )
        return frequencies / np.array(self.divisors, np.float64)


SCALINGS: dict[str, type[Plain]] = {
    "default": Plain,
    "linear": Linear,
    "llama3": Llama3,
    "yarn": Yarn,
    "divisors": Divisors,
}


def _rope_group(config: ModelConfig) -> str:
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def rope_settings(config: ModelConfig) -> Settings:
    """`rope_parameters`, or the older `rope_scaling`."""
    group = _rope_group(config)
    return Settings(config.value(group, dict[str, Any] | None, None) or {}, f"{group} in {config.origin}")


def read_rotated_share(config: ModelConfig, default: float) -> float:
    """The share of each head that RoPE turns."""
    key, kind = "partial_rotary_factor", Annotated[float, msgspec.Meta(gt=0, le=1)] | None
    return rope_settings(config).value(key, kind, None) or config.value(key, kind, None) or default


def without_rope_keys(config: ModelConfig, *keys: str) -> ModelConfig:
    """For a family that reads these keys itself, since `read_scaling` refuses any that it does not know."""
    rest = {key: value for key, value in rope_settings(config).items() if key not in keys}
    return config.overridden(**dict.fromkeys(keys), **{_rope_group(config): rest})


def read_scaling(config: ModelConfig, max_positions: int) -> Plain:
    group = _rope_group(config)
    given = config.value(group, dict[str, Any] | None, None) or {}
    settings = {key: value for key, value in given.items() if value is not None}
    if (
        group == "rope_scaling"
        and config.get("rope_parameters")
        and "rope_theta" not in {**config, **settings}
    ):
        raise CheckpointError(
            "config.json has both rope_scaling and rope_parameters. Merge them into rope_parameters."
        )

    kind = settings.setdefault("rope_type", settings.pop("type", "default"))
    if not isinstance(kind, str) or kind not in SCALINGS:
        raise CheckpointError(f"RoPE type {kind!r} is not implemented; supported: {', '.join(SCALINGS)}.")
    if settings.pop("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise CheckpointError("A partial_rotary_factor other than 1 is not implemented.")
    settings.setdefault("rope_theta", config.get("rope_theta", 10000))
    original = "original_max_position_embeddings"
    settings[original] = config.get(original) or settings.get(original, max_positions)
    if (
        kind == "yarn"
        and "factor" in given
        and isinstance(settings[original], int)
        and settings[original] > 0
    ):
        settings.setdefault("factor", max_positions / settings[original])
    try:
        return convert(settings, SCALINGS[kind])
    except msgspec.ValidationError as error:
        raise CheckpointError(f"config.json: {group} of type {kind!r}: {error}.") from None


def read_rotary(config: ModelConfig, head_dim: int, max_positions: int) -> Rotary:
    scaling = read_scaling(config, max_positions)
    # Rounded as transformers rounds them: far into a context, the last bit shows in the angle.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    periods = np.power(scaling.rope_theta, exponents.astype(np.float64)).astype(np.float32)
    frequencies = scaling.stretch((1 / periods).astype(np.float64))
    return Rotary(frequencies.astype(np.float32), scaling.scale(), int(scaling.reach()))
