"""Slices of the large families: real widths, with fewer layers, experts and n-gram rows, and random weights.

python -m benchmarks.slices NAME FOLDER
"""

import argparse
import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace.backends.dry_run import DummyWeights
from tailrace.checkpoint import ModelConfig, TensorRef
from tailrace.config import LlmArgs
from tailrace.models import resolve_target

_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
_LATENT = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 0,
    "n_routed_experts": 16,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}
SLICES: dict[str, dict[str, Any]] = {
    "gpt-oss": {  # 12 of gpt-oss-20b's 24 layers
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 12,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_scaling": _YARN | {"factor": 32.0, "truncate": False},
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "deepseek-v3": {  # 3 of 61 layers, 16 of 256 experts
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "max_position_embeddings": 163840,
        "rope_scaling": _YARN | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
        **_LATENT,
    },
    "glm-5": {  # 3 of 78 layers, 16 of 256 experts
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_attention_heads": 64,
        "rope_theta": 1000000,
        **_LATENT,
    },
    "qwen4-exp": {  # 4 of 48 layers, 128 of 512 experts, 1.6 of 320 million n-gram rows
        "architectures": ["Qwen4ExpForCausalLM"],
        "model_type": "qwen4_exp_text",
        "vocab_size": 248320,
        "eos_token_id": 248044,
        "hidden_size": 2560,
        "num_hidden_layers": 4,
        "num_attention_heads": 24,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25},
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "num_experts": 128,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 100_000,
    },
}
_NOISE = 2**24
_SAFETENSORS_TYPES = {"bfloat16": "BF16", "U8": "U8", "I64": "I64"}


class _NoStore:
    def __getattr__(self, name: str) -> Any:
        return lambda *arguments, **options: None


class _WithStackedExperts(DummyWeights):
    def __contains__(self, name: str) -> bool:
        return name.endswith(".experts.gate_up_proj") or super().__contains__(name)


def tensors_of(config: dict[str, Any], *, stacks_experts: bool = False) -> dict[str, TensorRef]:
    """Their names, types and shapes."""
    settings = ModelConfig(config)
    weights = (_WithStackedExperts if stacks_experts else DummyWeights)(settings, _NoStore())
    resolve_target(settings, LlmArgs(model="slice"))(settings, weights)
    return weights.asked


def write(config: dict[str, Any], folder: Path, *, stacks_experts: bool = False) -> Path:
    """As a checkpoint in the published form."""
    tensors, header, end = tensors_of(config, stacks_experts=stacks_experts), {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": _SAFETENSORS_TYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    random = np.random.default_rng(0)
    normal = random.standard_normal(_NOISE, np.float32)
    # Embeddings of unit size keep tokens distinct, so that they choose different experts.
    noise = {"rows": _bfloat16(normal), "weights": _bfloat16(normal * 0.02)}
    noise |= {
        "_blocks": random.integers(256, size=_NOISE, dtype=np.uint8),
        "_scales": random.integers(117, 120, _NOISE, np.uint8),
    }
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            file.writelines(piece.data for piece in _pieces(tensor, config, noise, random))
    return folder


def _bfloat16(values: NDArray[np.float32]) -> NDArray[Any]:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _pieces(
    tensor: TensorRef, config: dict[str, Any], noise: dict[str, NDArray[Any]], random: np.random.Generator
) -> Iterator[NDArray[Any]]:
    name, count = tensor.name, math.prod(tensor.shape)
    is_gemma = config["architectures"][0].startswith("Gemma")
    if tensor.dtype == "I64":
        sizes = np.full(count, config["ngram_vocab_size_base"])
        kinds = {
            "multipliers": random.integers(2**40, size=count) | 1,
            "sizes": sizes,
            "offsets": sizes.cumsum() - sizes,
        }
        yield kinds[name.rpartition("_")[2]]
    elif ("norm" in name and name.endswith("weight")) or name.endswith(("scale", "layer_scalar")):
        # Gemma 4 does not scale its attention scores, so its queries are small.
        yield _bfloat16(np.full(count, 0.1 if is_gemma and "q_norm" in name else 1, np.float32))
    else:
        is_unit = "embed_tokens" in name and not is_gemma  # Gemma scales its embeddings up itself.
        values = noise[name[-7:] if tensor.dtype == "U8" else "rows" if is_unit else "weights"]
        for first in range(0, count, _NOISE // 2):
            start = random.integers(_NOISE // 2)
            yield values[start : start + min(_NOISE // 2, count - first)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SLICES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write(SLICES[args.name], args.folder)
