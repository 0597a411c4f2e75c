"""The shape of a dense decoder, as read from a config."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.norm import RmsNorm
from tailrace.layers.rope import Rotary, read_rotary, read_rotated_share, without_rope_keys
from tailrace.layers.weights import Weights

Size = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
SmallSize = Annotated[int, msgspec.Meta(ge=1, le=2**14)]


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    epsilon: float
    rotary: Rotary
    tied_head: bool
    windows: tuple[int | None, ...]
    """For each layer, how many positions a token sees; None is all of them."""
    nope_layers: frozenset[int] = frozenset()
    """The layers whose queries and keys get no RoPE."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    """Whether each query and key head is normalized."""
    norm_offset: float = 0
    """Added to the norms' stored weights."""
    attention_scale: float | None = None
    sinks: bool = False
    fused_qkv: bool = False
    gated_attention: bool = False
    """Whether `q_proj` has a gate after each head's query. Its sigmoid multiplies that head's output."""
    query_scaling: tuple[float, int] | None = None
    """The beta and the period of `scale_by_position`."""
    sees_ahead: bool = False
    """Whether attention is bidirectional within an image."""
    prefix: str = "model"
    """The module that holds the embedding, the layers and the last norm."""
    head: str = "lm_head"

    def norm(self, weights: Weights, module: str, size: int | None = None) -> RmsNorm:
        return RmsNorm(weights, module, size or self.hidden_size, self.epsilon, self.norm_offset)


def read_spec(
    config: ModelConfig,
    *,
    max_positions: int,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    window: int | None = None,
    first_windowed_layer: int = 0,
    rotated_share: float | None = None,
    **features: Any,
) -> DecoderSpec:
    """The first three keywords are the family's defaults, for a config that is silent on them.

    So is `rotated_share`, for `partial_rotary_factor`. A family that gives none has no partial RoPE.
    """
    hidden_size = config.value("hidden_size", Size)
    heads = config.value("num_attention_heads", SmallSize)
    layers = config.value("num_hidden_layers", SmallSize)
    shared_heads = config.value("num_key_value_heads", SmallSize | None, kv_heads) or heads
    head_size = config.value("head_dim", SmallSize | None, head_dim) or hidden_size // heads
    max_positions = config.value("max_position_embeddings", Size, max_positions)
    if heads % shared_heads:
        raise CheckpointError(
            f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({shared_heads})."
        )
    rotated = head_size
    if rotated_share is not None:
        rotated = int(head_size * read_rotated_share(config, rotated_share))
        config = without_rope_keys(config, "partial_rotary_factor")
    if rotated % 2 or not rotated:
        raise CheckpointError(f"head_dim must be even and positive for RoPE, and is {rotated}.")
    return DecoderSpec(
        vocab_size=config.value("vocab_size", Size),
        hidden_size=hidden_size,
        intermediate_size=config.value("intermediate_size", Size),
        layers=layers,
        heads=heads,
        kv_heads=shared_heads,
        head_dim=head_size,
        max_positions=max_positions,
        epsilon=config.value("rms_norm_eps", Annotated[float, msgspec.Meta(ge=0, le=1)], 1e-6),
        rotary=read_rotary(config, rotated, max_positions),
        tied_head=config.value("tie_word_embeddings", bool, False),
        windows=_read_windows(config, layers, window, first_windowed_layer),
        **features,
    )


def read_optional_window(config: ModelConfig) -> dict[str, Any]:
    """`read_spec`'s window keywords, for configs that switch the window on with use_sliding_window."""
    if not config.value("use_sliding_window", bool, False):
        return {}
    return {
        "window": config.value("sliding_window", Size | None, 4096),
        "first_windowed_layer": config.value("max_window_layers", int, 28),
    }


def _read_windows(config: ModelConfig, layers: int, window: int | None, first: int) -> tuple[int | None, ...]:
    kinds = config.value("layer_types", list[Literal["full_attention", "sliding_attention"]] | None, None)
    if kinds is None:
        return tuple(window if layer >= first else None for layer in range(layers))
    if len(kinds) != layers:
        raise CheckpointError(f"layer_types has {len(kinds)} entries for {layers} layers.")
    if window is None and "sliding_attention" in kinds:
        raise CheckpointError("layer_types has sliding_attention, but no sliding_window is in effect.")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
