"""The toy models behind `files/`, and edited copies of those files."""

import zlib
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.toy import save_toy

FILES = Path(__file__).parent / "files"
SPLIT = [f"split-{number:05}-of-00003.gguf" for number in (1, 2, 3)]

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
# The toy behind each `<type>.gguf`. All of its matrices have that type, except in the mixture q4_k_m.
TOY_OF_TYPE = {
    **dict.fromkeys(["f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"], "blocks32"),
    **dict.fromkeys(["q4_k", "q5_k", "q6_k", "q4_k_m"], "blocks256"),
}


def save_source(folder, toy, weights=None):
    """As safetensors. NumPy's legacy generator gives the same weights in every version."""
    family, config = (FLOAT_TOYS | QUANTIZED_TOYS)[toy]
    path = save_toy(folder, family, **config) / "model.safetensors"
    if weights is None:
        weights = {name: _random(name, tensor.shape) for name, tensor in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})
    return path.parent


def _random(name, shape):
    mean, deviation = (0, 1.5 * shape[1] ** -0.5) if len(shape) == 2 else ("norm" in name, 0.3)
    return np.random.RandomState(zlib.crc32(name.encode())).normal(mean, deviation, shape).astype(np.float32)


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
    for tensor_name, data in (
        {tensor.name: tensor.data for tensor in reader.tensors} | (tensors or {})
    ).items():
        if data is not None:
            writer.add_tensor(tensor_name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
