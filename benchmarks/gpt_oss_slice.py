"""Writes a few layers of gpt-oss-20b, with random weights in its published form, for `tailrace bench`."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

HIDDEN, EXPERTS, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 2880, 32, 64, 8, 64, 201088


def normal(*shape: int) -> torch.Tensor:
    return (torch.randn(shape) * 0.02).bfloat16()


def layer_tensors(module: str) -> dict[str, torch.Tensor]:
    tensors = {
        f"{name}_layernorm.weight": torch.ones(HIDDEN).bfloat16() for name in ("input", "post_attention")
    }
    tensors["self_attn.sinks"] = normal(HEADS)
    for name, outputs, inputs in [
        ("self_attn.q_proj", HEADS * HEAD_DIM, HIDDEN),
        ("self_attn.k_proj", KV_HEADS * HEAD_DIM, HIDDEN),
        ("self_attn.v_proj", KV_HEADS * HEAD_DIM, HIDDEN),
        ("self_attn.o_proj", HIDDEN, HEADS * HEAD_DIM),
        ("mlp.router", EXPERTS, HIDDEN),
    ]:
        tensors |= {f"{name}.weight": normal(outputs, inputs), f"{name}.bias": normal(outputs)}
    for name, outputs in ("mlp.experts.gate_up_proj", 2 * HIDDEN), ("mlp.experts.down_proj", HIDDEN):
        groups = EXPERTS, outputs, HIDDEN // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(117, 120, groups, dtype=torch.uint8)
        tensors[f"{name}_bias"] = normal(EXPERTS, outputs)
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=6)
    args = parser.parse_args()
    torch.manual_seed(0)
    # Rows of unit size keep tokens distinct, so that they choose different experts.
    tensors = {
        "model.embed_tokens.weight": normal(VOCABULARY, HIDDEN) * 50,
        "lm_head.weight": normal(VOCABULARY, HIDDEN),
    }
    tensors["model.norm.weight"] = torch.ones(HIDDEN).bfloat16()
    for layer in range(args.layers):
        tensors |= layer_tensors(f"model.layers.{layer}")
    args.folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, args.folder / "model.safetensors")
    config = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": args.layers,
        "num_attention_heads": HEADS,
        "num_local_experts": EXPERTS,
        "vocab_size": VOCABULARY,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    (args.folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main()
