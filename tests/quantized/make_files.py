"""Remakes `files/` with each format's own library. See README.md."""

import copy
import importlib.util
import json
import shutil
import sys
import tempfile
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.quantized.toys import FILES, TRUTH
from tests.support.toy import edit_config, save_toy

# The MLP's width is no multiple of 64, so that GPTQ's last group of that size is a short one.
TOY = {
    "vocab_size": 72,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "head_dim": 16,
}


def toy(dtype, family="llama"):
    with tempfile.TemporaryDirectory() as folder:
        save_toy(folder, family, dtype=dtype, **TOY)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def linears(model, *but):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not name.endswith(("lm_head", *but))
    }


def skip_init(package):
    """Its `__init__` imports model code for an older transformers."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def save(model, folder, settings):
    model.config.save_pretrained(folder)
    edit_config(folder, architectures=[type(model).__name__], quantization_config=settings)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def awq(folder):
    skip_init("awq")
    skip_init("awq.models")
    sys.modules["awq.utils.calib_data"] = sys.modules["awq.quantize.scale"] = mock.Mock()
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, truth = toy("float16", "qwen2"), {}
    options = SimpleNamespace(group_size=32, w_bit=4, zero_point=True)
    for name, linear in linears(model, "k_proj").items():
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, linear.weight.data)
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T.contiguous(), zeros.T.contiguous())
        model.set_submodule(name, packed)
        truth[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    save(model, folder, AwqConfig(q_group_size=32, modules_to_not_convert=["k_proj"]).to_transformers_dict())
    return truth


def gptq(folder, bits, group_size, sym, desc_act=False):
    skip_init("auto_gptq")
    transformers.Conv1D = transformers.pytorch_utils.Conv1D
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    model, truth = toy("float16"), {}
    for name, linear in linears(model).items():
        outputs, inputs = linear.weight.shape
        solver = GPTQ(linear.float())
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(torch.randn(256, inputs), None)
        with mock.patch("torch.cuda.synchronize"):
            found = solver.fasterquant(group_size=group_size, actorder=desc_act)
        packed = QuantLinear(bits, group_size, inputs, outputs, bias=True)  # As AutoGPTQ always has it.
        packed.pack(linear, *found)
        model.set_submodule(name, packed.half())
        truth[name] = packed(torch.eye(inputs).half()).T
    settings = transformers.GPTQConfig(bits, group_size=group_size, sym=sym, desc_act=desc_act)
    save(model, folder, json.loads(settings.to_json_string(use_diff=False)))
    return truth


def compressed(folder, *groups, **settings):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = toy("bfloat16")
    groups = {f"group_{index}": group for index, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"], **settings))
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.fill_(0.02)
    for linear in linears(model).values():
        numbers, (bands, across) = (
            linear.quantization_scheme.weights,
            linear.weight_scale.view(len(linear.weight_scale), -1).shape,
        )
        blocks = linear.weight.view(bands, -1, across, linear.in_features // across)
        low, high = (each.view_as(linear.weight_scale) for each in (blocks.amin((1, 3)), blocks.amax((1, 3))))
        if (whole := getattr(linear, "weight_global_scale", None)) is not None:
            whole.data.copy_(generate_gparam(low.min(), high.max()))
        scale, zero = calculate_qparams(low, high, numbers, whole)
        linear.weight_scale.data.copy_(scale)
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save(model, folder, None)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: linear.weight for name, linear in linears(model).items()}


def modelopt(folder, recipe, attention=None):
    """`attention` is another recipe, for those modules."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = toy("bfloat16")
    names = list(linears(model))
    recipe = mtq.utils.update_quant_cfg_with_kv_cache_quant(getattr(mtq, recipe), mtq.FP8_KV_CFG["quant_cfg"])
    for entry in copy.deepcopy(getattr(mtq, attention)["quant_cfg"]) if attention else ():
        if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            recipe["quant_cfg"].append(entry | {"quantizer_name": "*self_attn" + entry["quantizer_name"]})
    mtq.quantize(model, recipe, lambda model: model(torch.arange(72)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    saved = load_file(folder / "model.safetensors")

    def read_back(name):
        codes, scales = saved[f"{name}.weight"], saved[f"{name}.weight_scale"]
        if codes.dtype != torch.uint8:
            return from_quantized_weight(codes, scales.view(-1, 1), "fp8", torch.float32)
        packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        whole = saved[f"{name}.weight_scale_2"]
        return packed.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16})

    return {name: read_back(name) for name in names}


def group(*targets, inputs=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


FP8 = {"num_bits": 8, "type": "float"}
PER_TOKEN = FP8 | {"strategy": "token", "dynamic": True}
GROUPED = {"strategy": "group", "group_size": 32}
FP4 = {"num_bits": 4, "type": "float"}
NVFP4 = FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
MAKERS = {
    "awq": awq,
    "gptq4": partial(gptq, bits=4, group_size=64, sym=True),
    "gptq4_zeros": partial(gptq, bits=4, group_size=-1, sym=False, desc_act=True),
    "gptq4_act_order": partial(gptq, bits=4, group_size=32, sym=False, desc_act=True),
    "gptq8": partial(gptq, bits=8, group_size=32, sym=True),
    "gptq8_zeros": partial(gptq, bits=8, group_size=32, sym=False),
    "compressed_integers": lambda folder: compressed(
        folder,
        group("Linear", num_bits=4, **GROUPED),
        group("re:.*mlp", num_bits=4, symmetric=False, **GROUPED),
        group("re:.*k_proj", num_bits=8, strategy="channel"),
        group("re:.*v_proj", num_bits=8, symmetric=False, **GROUPED),
        group("model.layers.0.mlp.down_proj", num_bits=4, strategy="group", group_size=16),
    ),
    "compressed_fp8": lambda folder: compressed(
        folder,
        group("Linear", inputs=PER_TOKEN, strategy="channel", **FP8),
        group("re:.*mlp", inputs=FP8, strategy="tensor", **FP8),
        group("re:.*o_proj", strategy="channel", **FP8),
        kv_cache_scheme=FP8,
    ),
    "compressed_mixed": lambda folder: compressed(
        folder,
        group("Linear", inputs=NVFP4 | {"dynamic": "local"}, **NVFP4),
        group("re:.*[qk]_proj", strategy="block", block_structure=[16, 128], **FP8),
        group("re:.*o_proj", scale_dtype=torch.uint8, **FP4, **GROUPED),
    ),
    "modelopt_mixed": partial(modelopt, recipe="NVFP4_DEFAULT_CFG", attention="FP8_DEFAULT_CFG"),
    "modelopt": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt_channels": partial(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
}


def make(name):
    shutil.rmtree(folder := FILES / name, ignore_errors=True)
    folder.mkdir(parents=True)
    with torch.no_grad():
        truth = MAKERS[name](folder)
    weights = {f"{module}.weight": weight.detach().float().numpy() for module, weight in truth.items()}
    np.savez_compressed(folder / TRUTH, **weights)


if __name__ == "__main__":
    for name in sys.argv[1:] or MAKERS:
        make(name)
