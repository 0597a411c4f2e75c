"""GGUF metadata, turned into the keys of config.json."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from tailrace.checkpoint.gguf.rope import rope_parameters
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

_Size = Annotated[int, Meta(ge=1, le=2**30)]

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}

# Keys that change a model's answers, with the values at which they do not.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "expert_count": (0,),
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.dimension_sections": ([0, 0, 0, 0],),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def supported_architecture(metadata: Settings) -> str:
    """Needs no tensor, so that a model that cannot run is refused before its other parts download."""
    if (kind := metadata.value("general.type", str, "model")) != "model":
        raise CheckpointError(f"{metadata.origin} is not a model: its general.type is {kind!r}.")
    architecture: str = metadata.value("general.architecture", str)
    if architecture not in _CLASSES:
        raise CheckpointError(
            f"{metadata.origin} has the GGUF architecture {architecture!r}; supported: {', '.join(_CLASSES)}."
        )
    for key, neutral in _NOT_IMPLEMENTED.items():
        _require(metadata, f"{architecture}.{key}", neutral)
    return architecture


def read_config(
    metadata: Settings, architecture: str, tensors: Mapping[str, TensorRef], rope_divisors: TensorRef | None
) -> ModelConfig:
    """`tensors` has GGUF's names."""

    def size(key: str, *default: int) -> int:
        value: int = metadata.value(f"{architecture}.{key}", _Size, *default)
        return value

    hidden_size, heads = size("embedding_length"), size("attention.head_count")
    head_dim = size("attention.key_length", hidden_size // heads)
    if head_dim % 2 or not head_dim:
        raise CheckpointError(f"{metadata.origin} has heads of {head_dim}, and RoPE needs an even size.")
    for key in ("attention.value_length", "rope.dimension_count"):
        _require(metadata, f"{architecture}.{key}", (head_dim,))
    if "token_embd.weight" not in tensors:
        raise CheckpointError(f"{metadata.origin} lacks the tensor 'token_embd.weight'.")
    context = size("context_length")
    values = {
        "architectures": [_CLASSES[architecture]],
        "model_type": architecture,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": size("feed_forward_length"),
        "num_hidden_layers": size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": metadata.value(
            f"{architecture}.attention.layer_norm_rms_epsilon", Annotated[float, Meta(ge=0, le=1)]
        ),
        "rope_parameters": rope_parameters(metadata, architecture, head_dim, context, rope_divisors),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    window_key = f"{architecture}.attention.sliding_window"
    if 0 < (window := metadata.value(window_key, int, 0)) < context:
        if architecture != "llama":
            _require(metadata, window_key, ())
        values.update(architectures=["MistralForCausalLM"], model_type="mistral", sliding_window=window)
    return ModelConfig(values, metadata.origin)


def _require(metadata: Settings, key: str, allowed: tuple[Any, ...]) -> None:
    if key in metadata and metadata[key] not in allowed:
        raise CheckpointError(
            f"{metadata.origin} sets {key} to {metadata[key]!r:.100}, which is not implemented."
        )
