"""Nemotron-H's config, under the names and with the defaults that transformers gives it."""

from typing import Annotated, Literal

from msgspec import Meta

from tailrace.checkpoint import ModelConfig
from tailrace.layers.decoder_spec import DecoderSpec, read_spec

_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "layer_types": "layers_block_type",
}
_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}
_LayerType = Literal["linear_attention", "mamba", "full_attention", "attention", "mlp", "moe"]


def completed(config: ModelConfig) -> ModelConfig:
    newer = {new: config[old] for old, new in _OLDER_KEYS.items() if config.get(old) is not None}
    return config.overridden(**newer).with_defaults(
        intermediate_size=21504,
        moe_intermediate_size=7688,
        moe_shared_expert_intermediate_size=7688,
        mamba_num_heads=128,
        mamba_head_dim=64,
        n_groups=8,
        ssm_state_size=128,
        conv_kernel=4,
    )


def read_pattern(config: ModelConfig) -> str:
    """A letter for each layer: M for Mamba-2, * for attention, - for an MLP, and E for experts."""
    types = Annotated[list[_LayerType], Meta(min_length=1)] | None
    if kinds := config.value("layers_block_type", types, None):
        return "".join(_LETTERS[kind] for kind in kinds)
    pattern: str = config.value(
        "hybrid_override_pattern", Annotated[str, Meta(pattern=r"^[ME*-]+\Z")], "ME*-"
    )
    return pattern


def read_decoder_spec(config: ModelConfig, layers: int, prefix: str) -> DecoderSpec:
    """No layer has RoPE, whatever the config says of it."""
    config = config.overridden(
        num_hidden_layers=layers,
        rms_norm_eps=config.value("layer_norm_epsilon", Annotated[float, Meta(ge=0, le=1)], 1e-5),
        rope_theta=1e4,
        **dict.fromkeys(("layer_types", "rope_scaling", "rope_parameters", "partial_rotary_factor")),
    )
    return read_spec(
        config,
        max_positions=4096,
        kv_heads=8,
        head_dim=128,
        nope_layers=frozenset(range(layers)),
        mlp_bias=config.value("mlp_bias", bool, False),
        prefix=prefix,
    )
