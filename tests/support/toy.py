"""Tiny random checkpoints, saved by transformers itself."""

import json
from pathlib import Path

FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3Moe",
    "gpt_oss": "GptOss",
    "gemma3": "Gemma3",
    "phi3": "Phi3",
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
OWN_SIZES = {
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44},
    "gpt_oss": EXPERTS | {"sliding_window": 37},
    "gemma3": {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"pad_token_id": 0},
}

# No size is a multiple of a vector, a panel or a group.
TOY = {
    "vocab_size": 211,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_toy(folder, family="llama", *, dtype="float32", shard_size="1GB", **config):
    """Weights are large enough, and norms and biases random enough, that a wrong op shows."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    name = FAMILIES[family]
    torch.manual_seed(0)
    kind = getattr(transformers, f"{name}ForCausalLM")
    model = kind(kind.config_class(**TOY | OWN_SIZES.get(family, {}) | config))
    for key, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=1.5 * parameter.shape[1] ** -0.5)
        else:
            parameter.data.normal_(mean=float("norm" in key), std=0.3)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def edit_config(folder, *, drop=(), **changes):
    path = Path(folder) / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(config | changes))
    return Path(folder)
