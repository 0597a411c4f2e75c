"""LoRA adapters of toy models: saved by PEFT itself, or written directly where a test needs no PEFT."""

import json
from pathlib import Path

import numpy as np

from tailrace import SamplingParams

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def _base(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", experts_implementation="eager"
    )


def save_with_peft(folder, base, dtype="float32", **config):
    """Its weights are large enough that leaving out any one module shows."""
    import peft
    import torch

    torch.manual_seed(1)
    settings = {"r": 5, "lora_alpha": 7, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"} | config
    model = peft.get_peft_model(_base(base), peft.LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if ".lora_" in name and parameter.ndim == 2:
            parameter.data.normal_(std=0.6 * parameter.shape[1] ** -0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return Path(folder)


def peft_logprobs(base, adapter, ids):
    """[position, token]: row i predicts token i + 1."""
    import peft
    import torch

    model = peft.PeftModel.from_pretrained(_base(base), adapter)
    with torch.inference_mode():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()


def write_adapter(folder, base, seed=0, rank=4, targets=PROJECTIONS, edit=None, **config):
    """`edit` may change the dict of tensors before it is saved."""
    from safetensors.numpy import save_file

    from tailrace.checkpoint import Checkpoint

    random, tensors = np.random.default_rng(seed), {}
    for name, tensor in Checkpoint.open(str(base)).tensors().items():
        if (module := name.removesuffix(".weight")).rpartition(".")[2] in targets:
            for side, shape in ("A", (rank, tensor.shape[1])), ("B", (tensor.shape[0], rank)):
                values = random.normal(0, 0.6 * shape[1] ** -0.5, shape).astype(np.float32)
                tensors[f"base_model.model.{module}.lora_{side}.weight"] = values
    if edit:
        edit(tensors)
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    settings |= {"base_model_name_or_path": str(base)} | config
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    return folder


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(3, 70, size=length).tolist()


def exact(max_tokens=12):
    return SamplingParams(max_tokens=max_tokens, logprobs=3, ignore_eos=True)


def bits(output):
    return output.outputs[0].token_ids, output.outputs[0].logprobs
