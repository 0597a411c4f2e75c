"""Slices as Q4_K_M files, made by llama.cpp's converter and quantizer from random weights.

python -m benchmarks.gguf_slices NAME...

Each has one period of the model's layers and all of its experts. The vocabulary shrinks with the depth, so
that `lm_head` keeps its share of the work.
"""

import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks import options, slices
from benchmarks.peers import Peers

_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": [*["linear_attention"] * 3, "full_attention"],
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25},
}
GGUF_SLICES: dict[str, dict[str, Any]] = {
    "qwen3.5-27b": {  # 4 of 64 layers
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": 15520,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        **_QWEN3_5,
    },
    "qwen3.5-35b-a3b": {  # 4 of 40 layers
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 24832,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        **_QWEN3_5,
    },
    "gemma-4-26b-a4b": {  # 6 of 30 layers
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "vocab_size": 52416,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 6,
        "layer_types": [*["sliding_attention"] * 5, "full_attention"],
        "sliding_window": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
}
# Quantizing takes minutes for each billion weights, so the other experts are copies of these. With 8, the
# quantizer would choose Mixtral's mixture of types.
_QUANTIZED_EXPERTS = 16


def file_of(name: str, peers: Peers) -> Path:
    """Made on first use, and kept in the work folder."""
    file, config = peers.folder / "models" / f"{name}-slice-q4_k_m.gguf", GGUF_SLICES[name]
    if file.exists():
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    experts = config.get("num_experts", 0)
    with tempfile.TemporaryDirectory(dir=peers.folder) as scratch:
        fewer = {"num_experts": _QUANTIZED_EXPERTS} if experts else {}
        source = slices.write(config | fewer, Path(scratch), stacks_experts=True)
        made = source / "quantized.gguf"
        peers.quantize(peers.gguf_of_slice(source, *["--no-mtp"] * name.startswith("qwen")), made, "q4_k_m")
        if experts:
            made = _with_copied_experts(made, source / "whole.gguf", experts)
        made.rename(file)
    return file


def _with_copied_experts(source: Path, target: Path, experts: int) -> Path:
    """Each copy lies elsewhere in memory, and gets a random row of its own in the router."""
    reader, random = gguf.GGUFReader(source), np.random.default_rng(0)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), use_temp_file=True)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            value = experts if key.endswith(".expert_count") else field.contents()
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        data = tensor.data
        if "_exps." in tensor.name:
            data = np.concatenate([data] * (experts // len(data)))
        elif tensor.name.endswith(".ffn_gate_inp.weight"):
            data = random.standard_normal((experts, data.shape[1]), np.float32) * data.std()
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


if __name__ == "__main__":
    parser = options.make_parser(__doc__)
    parser.add_argument("names", nargs="+", choices=GGUF_SLICES)
    args = parser.parse_args()
    for each in args.names:
        print(file_of(each, Peers(args.work_dir.expanduser().resolve(), args.isa)))
