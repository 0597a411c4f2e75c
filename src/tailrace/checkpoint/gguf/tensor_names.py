"""GGUF's names for tensors, turned into transformers'."""

import re
from collections.abc import Mapping
from dataclasses import replace

from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

_OUTER = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_LAYER_TENSOR = re.compile(rf"blk\.([0-9]+)\.({'|'.join(_IN_LAYER)})\.(weight|bias)")


def rename_tensors(stored: Mapping[str, TensorRef], config: ModelConfig) -> dict[str, TensorRef]:
    """A tensor that we do not know keeps its name, and the loader then refuses it."""
    # llama.cpp rotates neighbouring channels for Llama, so its converter reorders the rows to suit.
    interleaved_head_dim = config["head_dim"] if config["model_type"] in ("llama", "mistral") else 0
    tensors: dict[str, TensorRef] = {}
    for tensor in stored.values():
        name, head_dim = _OUTER.get(tensor.name, tensor.name), 0
        if match := _LAYER_TENSOR.fullmatch(name):
            layer, module, role = match.groups()
            name = f"model.layers.{layer}.{_IN_LAYER[module]}.{role}"
            head_dim = interleaved_head_dim if module in ("attn_q", "attn_k") else 0
        if head_dim and tensor.shape[0] % head_dim:
            raise CheckpointError(
                f"Tensor {tensor.name!r} in {tensor.path} has {tensor.shape[0]} rows, "
                f"which do not divide into heads of {head_dim}."
            )
        if name in tensors:
            raise CheckpointError(f"{tensor.path} holds tensor {name!r} under two names.")
        tensors[name] = replace(tensor, name=name, interleaved_head_dim=head_dim)
    return tensors
