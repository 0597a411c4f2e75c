"""Gemma 4's config, with transformers' defaults, and as each of its two kinds of layer sees it."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.models import wrapper
from tailrace.models.checks import NoTarget

LayerType: TypeAlias = Literal["full_attention", "sliding_attention"]

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "num_kv_shared_layers": 0,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
_HEAD_KEYS = {"head_dim", "num_key_value_heads"}


def text_config(config: ModelConfig) -> ModelConfig:
    """The language model's section, with every layer's type filled in."""
    text = wrapper.text_config(config)
    if config.architecture.startswith("Gemma4Unified"):
        # It has neither per-layer embeddings nor experts, whatever its config says.
        absent = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
        text = ModelConfig({**_UNIFIED_DEFAULTS, **text, **absent}, config.origin)
    text = text.with_defaults(**_DEFAULTS)
    layers = text.value("num_hidden_layers", Annotated[int, Meta(ge=1, le=2**14)])
    usual = ["sliding_attention" if (layer + 1) % 6 else "full_attention" for layer in range(layers)]
    kinds = text.value("layer_types", list[LayerType] | None, None) or usual
    # transformers gives the last layer no window.
    return text.overridden(layer_types=[*kinds[:-1], "full_attention"])


def layer_configs(text: ModelConfig) -> dict[LayerType, ModelConfig]:
    """For each kind of layer that the model has, a config with that kind's heads and RoPE."""
    kinds: list[LayerType] = text["layer_types"]
    return {
        kind: text.overridden(**_heads_of(text, kind), **_rope_of(text, kind))
        for kind in dict.fromkeys(kinds)
    }


def _heads_of(text: ModelConfig, kind: LayerType) -> dict[str, Any]:
    """Published configs have `global_` keys. transformers saves them as `per_layer_config`."""
    if "per_layer_config" not in text:
        if kind == "sliding_attention":
            return {}
        kv_heads = text.get("num_global_key_value_heads") if text.get("attention_k_eq_v") else None
        return {
            "head_dim": text["global_head_dim"],
            "num_key_value_heads": kv_heads or text["num_key_value_heads"],
        }
    given = text.value("per_layer_config", dict[str, dict[str, Any]] | None) or {}
    by_layer = {key.lstrip("0") or "0": value for key, value in given.items()}
    usual = {key: text[key] for key in _HEAD_KEYS}
    first, *others = (
        usual | by_layer.get(str(layer), {}) for layer, own in enumerate(text["layer_types"]) if own == kind
    )
    if first.keys() != _HEAD_KEYS or any(other != first for other in others):
        raise NoTarget(
            "per_layer_config may set only head_dim and num_key_value_heads, and to the same values for "
            f"every {kind} layer."
        )
    heads: dict[str, Any] = first
    return heads


def _rope_of(text: ModelConfig, kind: LayerType) -> dict[str, Any]:
    """Proportional RoPE is linear scaling in which only the first `rotated_share` of the pairs turn."""
    by_kind = text.value("rope_parameters", dict[str, Any])
    if not isinstance(rope := by_kind.get(kind), dict):
        raise CheckpointError(f"{text.origin}: rope_parameters has no settings for {kind}.")
    share = 1
    if rope.get("rope_type") == "proportional":
        rope = {"factor": 1, **rope, "rope_type": "linear"}
        share = rope.pop("partial_rotary_factor", 1)
    return {"rope_parameters": rope, "rope_scaling": None, "rotated_share": share}
