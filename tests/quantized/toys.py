"""The checkpoints in `files/`, and edited copies of them."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tailrace.checkpoint import Checkpoint
from tests.support.toy import edit_config

FILES = Path(__file__).parent / "files"
TRUTH = "dequantized.npz"
UP = "model.layers.0.mlp.up_proj"

# The types in which each one's quantized modules appear.
TOYS = {
    "awq": {"q4_1"},
    "gptq4": {"q4_0"},
    "gptq4_zeros": {"q4_1"},
    "gptq4_act_order": {"float16"},
    "gptq8": {"q8_0"},
    "gptq8_zeros": {"float16"},
    "compressed_integers": {"q4_0", "q4_1", "q8_0", "float16"},
    "compressed_fp8": {"fp8"},
    "compressed_mixed": {"nvfp4", "block_fp8", "mxfp4"},
    "modelopt_mixed": {"nvfp4", "fp8"},
    "modelopt": {"fp8"},
    "modelopt_channels": {"fp8"},
}


def truth(toy):
    """The quantized modules' weights, as the library that wrote them reads them."""
    with np.load(FILES / toy / TRUTH) as weights:
        return dict(weights)


def raw(toy):
    return load_file(FILES / toy / "model.safetensors")


def settings_of(toy):
    return json.loads((FILES / toy / "config.json").read_text())["quantization_config"]


def tensors_of(folder):
    return Checkpoint.open(str(folder)).tensors()


def weights_of(folder):
    return {name: tensor.read() for name, tensor in tensors_of(folder).items()}


def edited(folder, toy, settings=None, tensors=None):
    """A copy with other quantization settings or tensors. None removes a tensor."""
    folder = shutil.copytree(FILES / toy, folder / toy)
    if tensors:
        kept = {name: tensor for name, tensor in (raw(toy) | tensors).items() if tensor is not None}
        save_file({name: tensor.contiguous() for name, tensor in kept.items()}, folder / "model.safetensors")
    return edit_config(folder, quantization_config=settings_of(toy) | (settings or {}))


def dequantized(folder, toy):
    """The same model with its library's own dequantized weights, and nothing of its quantization."""
    ends = ("weight", "bias") if toy == "awq" else ("weight",)  # The only one whose model has biases.
    tensors = {name: tensor.float() if name.endswith(ends) else None for name, tensor in raw(toy).items()}
    tensors |= {name: torch.from_numpy(weight) for name, weight in truth(toy).items()}
    return edit_config(edited(folder, toy, tensors=tensors), drop=["quantization_config"])
