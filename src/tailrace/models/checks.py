"""Reasons to decline a checkpoint that several routes share."""

from typing import Any

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.errors import CheckpointError
from tailrace.models.registry import ComputeCapability, NoTarget

# Settings that change a model's answers, with the values at which they do not.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (None, True),
    "rope_interleaved": (None, False),
    "attention_chunk_size": (None,),
    "per_layer_config": (None, {}),
}


def require_neutral(config: ModelConfig, values: dict[str, tuple[Any, ...]]) -> None:
    for key, neutral in values.items():
        if key in config and config[key] not in neutral:
            raise NoTarget(f"config.json sets {key} to {config[key]!r:.200}, which is not implemented.")


def require_plain_decoder(config: ModelConfig, compute_capability: ComputeCapability) -> None:
    """Raises NoTarget unless `layers.decoder` computes what this config describes, on any device."""
    require_neutral(config, NEUTRAL_VALUES)
    require_rope(config)


def require_latent_decoder(config: ModelConfig, args: LlmArgs) -> None:
    """The same for `layers.latent_decoder`."""
    routing = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
    require_neutral(config, {**NEUTRAL_VALUES, **routing, "mlp_bias": (False,)})
    require_rope(config)
    require_float_cache(config, args)


def require_cpu(config: ModelConfig, args: LlmArgs, compute_capability: ComputeCapability) -> None:
    """The device is known before its capability is, and so before torch is imported."""
    if compute_capability is not None or args.device == "cuda":
        raise NoTarget(f"The native target of this {config.architecture} has kernels only for the CPU.")


def require_rope(config: ModelConfig) -> None:
    from tailrace.layers.rope import read_scaling

    try:
        read_scaling(config, config.value("max_position_embeddings", int, 1))
    except CheckpointError as error:
        raise NoTarget(str(error)) from None


def require_float_cache(config: ModelConfig, args: LlmArgs) -> None:
    if (dtype := args.kv_cache_config.dtype) in ("int8", "fp8"):
        raise NoTarget(f"The native target of {config.architecture} has no {dtype} KV cache.")
