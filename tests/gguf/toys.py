"""The toy models behind `files/`, and edited copies of those files."""

import zlib
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.toy import edit_config, save_toy

FILES = Path(__file__).parent / "files"
SPLIT = [f"split-{number:05}-of-00003.gguf" for number in (1, 2, 3)]

_FOUR_BIT_FLOATS = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_NARROW = {"vocab_size": 440, "hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 4}
_TIED = {"tie_word_embeddings": True}
_ORIGINAL = {"original_max_position_embeddings": 512}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 16.0}

# Each is saved in float32, as `<name>.gguf`.
FLOAT_TOYS = {
    "llama": ("llama", _NARROW | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "llama3": ("llama", _NARROW | _TIED | {"rope_parameters": _LLAMA3 | _ORIGINAL | {"rope_theta": 5e4}}),
    "mistral": ("mistral", _NARROW | _TIED | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "qwen2": ("qwen2", _NARROW | _TIED | {"head_dim": 6}),
    "qwen3": ("qwen3", _NARROW | _TIED | {"rope_parameters": _YARN | _ORIGINAL}),
}
_TINY = _TIED | {"vocab_size": 70, "hidden_size": 24, "intermediate_size": 12, "num_attention_heads": 4}
_BLOCKS = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32}
_LATENT = _TINY | {"num_key_value_heads": 4, "moe_intermediate_size": 6, "scoring_func": "sigmoid"}
_LATENT |= {"q_lora_rank": 14, "kv_lora_rank": 18, "routed_scaling_factor": 1.5}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
# Also in float32, but for gpt-oss's experts. What no key of a file holds has its published value.
FAMILY_TOYS = {
    "mixtral": ("mixtral", _TINY),
    "qwen3moe": ("qwen3_moe", _TINY | {"moe_intermediate_size": 10, "norm_topk_prob": True}),
    "gpt-oss": ("gpt_oss", _TINY | _BLOCKS),
    "gemma3": (
        "gemma3",
        _TINY
        | {"hidden_size": 12, "num_attention_heads": 2, "num_hidden_layers": 7, "layer_types": None}
        | {"query_pre_attn_scalar": 12, "rope_parameters": _GEMMA3_ROPE},
    ),
    "phi3": (
        "phi3",
        _TINY
        | {"num_attention_heads": 2, "sliding_window": 37, "rope_parameters": _LONGROPE}
        | {"original_max_position_embeddings": 128, "vocab_size": 440},
    ),
    "smollm3": ("smollm3", _TINY | {"hidden_size": 12, "num_hidden_layers": 5, "no_rope_layer_interval": 4}),
    "deepseek2": (
        "deepseek_v3",
        _LATENT | {"rope_parameters": _YARN | _ORIGINAL | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "glm-dsa": (
        "glm_moe_dsa",
        _LATENT | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"], "index_head_dim": 12},
    ),
    "qwen4exp": (
        "qwen4_exp",
        _TINY | {"moe_intermediate_size": 6, "shared_expert_intermediate_size": 10, "ple_embed_dim": 24},
    ),
}
# In Q8_0, with attention's projections fused where the converter can.
Q8_TOYS = {"mixtral-q8_0": ("mixtral", _TINY | _BLOCKS | {"head_dim": 8})}
Q8_TOYS["deepseek2-q8_0"] = (
    "deepseek_v3",
    _LATENT
    | _BLOCKS
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": None, "n_routed_experts": 6}
    | {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 16},
)
_SMALL_VOCABULARY = {"vocab_size": 70, "num_attention_heads": 4, "head_dim": 16}
# Named for the size of block that their widths allow.
QUANTIZED_TOYS = {
    "blocks32": ("llama", _SMALL_VOCABULARY | {"hidden_size": 64, "intermediate_size": 96}),
    "blocks256": (
        "llama",
        _SMALL_VOCABULARY
        | _TIED
        | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 16, "num_hidden_layers": 1},
    ),
}
QUANTIZED_TOYS["two_layers"] = ("llama", QUANTIZED_TOYS["blocks256"][1] | {"num_hidden_layers": 2})
# The matrices of `low_bits.gguf`, which is made from that toy, and how far each type may be from its source.
LOW_BIT_TYPES = {
    "token_embd": ("iq3_s", 0.2),
    "blk.0.attn_q": ("iq1_s", 0.5),
    "blk.0.attn_k": ("iq3_xxs", 0.25),
    "blk.0.attn_v": ("iq4_xs", 0.1),
    "blk.0.attn_output": ("iq1_m", 0.5),
    "blk.0.ffn_gate": ("iq2_xxs", 0.4),
    "blk.0.ffn_up": ("q2_k", 0.35),
    "blk.0.ffn_down": ("iq2_xs", 0.35),
    "blk.1.attn_q": ("tq1_0", 0.9),
    "blk.1.attn_k": ("q3_k", 0.2),
    "blk.1.attn_v": ("iq3_s", 0.2),
    "blk.1.attn_output": ("q2_0", 0.9),
    "blk.1.ffn_gate": ("tq2_0", 0.9),
    "blk.1.ffn_up": ("q1_0", 0.65),
    "blk.1.ffn_down": ("iq2_s", 0.3),
}
# The toy behind each `<type>.gguf`. All of its matrices have that type, except in the mixture q4_k_m.
TOY_OF_TYPE = {
    **dict.fromkeys(["f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"], "blocks32"),
    **dict.fromkeys(["q4_k", "q5_k", "q6_k", "q4_k_m"], "blocks256"),
}


def save_source(folder, toy, weights=None):
    """As safetensors. NumPy's legacy generator gives the same weights in every version."""
    family, config = (FLOAT_TOYS | QUANTIZED_TOYS | FAMILY_TOYS | Q8_TOYS)[toy]
    path = save_toy(folder, family, **config) / "model.safetensors"
    if weights is None:
        weights = {name: _random(name, tensor) for name, tensor in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})
    return path.parent


def _random(name, tensor):
    shape = tensor.shape
    if tensor.dtype.kind != "f":
        return tensor
    if _is_mxfp4(name):
        codes, exponents = _mxfp4(name, shape)
        values = _FOUR_BIT_FLOATS[codes] * np.exp2(exponents[..., None] - 127.0)
        return values.reshape(shape[0], shape[2], -1).swapaxes(1, 2).astype(np.float32, order="C")
    mean, deviation = (0, 1.5 * shape[1] ** -0.5) if len(shape) == 2 else ("norm" in name, 0.3)
    return np.random.RandomState(zlib.crc32(name.encode())).normal(mean, deviation, shape).astype(np.float32)


def _is_mxfp4(name):
    return name.endswith(("experts.gate_up_proj", "experts.down_proj"))


def _mxfp4(name, shape):
    experts, inputs, outputs = shape
    random, blocks = np.random.RandomState(zlib.crc32(name.encode())), (experts, outputs, inputs // 32)
    return random.randint(16, size=(*blocks, 32), dtype=np.uint8), random.randint(122, 125, blocks, np.uint8)


def pack_experts(folder):
    """Turns gpt-oss's source into its published form, with the same values."""
    tensors = load_file(path := folder / "model.safetensors")
    for name in list(filter(_is_mxfp4, tensors)):
        codes, tensors[f"{name}_scales"] = _mxfp4(name, tensors.pop(name).shape)
        tensors[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
    save_file(tensors, path, {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def edited(folder, name, changes=None, tensors=None):
    """A copy of `files/<name>.gguf` with other keys or tensors. None removes one."""
    reader = gguf.GGUFReader(FILES / f"{name}.gguf")
    writer = gguf.GGUFWriter(path := Path(folder) / "edited.gguf", "")
    writer.kv_data[0].clear()
    changes = changes or {}
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in changes:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in changes.items():
        if value is not None:
            is_count = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    writer.data_alignment = changes.get("general.alignment", 32)
    types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
    for tensor_name, data in (
        {tensor.name: tensor.data for tensor in reader.tensors} | (tensors or {})
    ).items():
        if data is not None:
            is_packed = data.dtype == np.uint8
            writer.add_tensor(tensor_name, data, raw_dtype=types[tensor_name] if is_packed else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
