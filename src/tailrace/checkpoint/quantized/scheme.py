"""Tells from the small files how a checkpoint was quantized, and so how to read its tensors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.quantized.compressed_tensors import CompressedTensors
from tailrace.checkpoint.quantized.fp4 import Nvfp4Ref
from tailrace.checkpoint.quantized.fp8 import Fp8, fp8_of, grid_of
from tailrace.checkpoint.quantized.grouped import Awq, Gptq
from tailrace.checkpoint.quantized.modelopt import ModelOpt
from tailrace.checkpoint.quantized.raw import E4M3, RawTensors, Scheme, require
from tailrace.checkpoint.quantized.stacks import derive_stack, is_stack, stack_of
from tailrace.checkpoint.scaled import scaled_row_bytes
from tailrace.checkpoint.tensor import BY_DTYPE, TensorRef
from tailrace.errors import CheckpointError

_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "fp8": Fp8,
}
# Calibration of activations and of the KV cache, which are scaled at run time instead.
_UNUSED = {
    "activation_scale",
    "input_global_scale",
    "qscale_act",
    "kv_scale",
    "prob_scale",
    "k_bias",
    "v_bias",
    *(f"{what}_{kind}" for what in ("input", "output", "q", "k", "v") for kind in ("scale", "zero_point")),
}


def read_scheme(settings: Settings, *, own_file: bool) -> Scheme:
    """`own_file` says that the settings are not part of config.json."""
    method = settings.value("quant_method", str | None, None) or settings.value("method", str | None, None)
    method = (method or _implied_method(settings, own_file)).lower().replace("_", "-")
    method = "modelopt" if method.startswith("modelopt-") else method
    require(settings.origin, "quant_method", method, *_SCHEMES)
    return _SCHEMES[method](settings)


def derive_tensors(scheme: Scheme, tensors: Mapping[str, TensorRef]) -> dict[str, TensorRef]:
    """Puts one `<module>.weight` in place of the tensors of each quantized module.

    A stack of experts keeps its name, and takes in its scales.
    """
    raw = RawTensors(tensors)
    for tensor in [each for each in tensors.values() if is_stack(each, raw)]:
        raw.left[tensor.name] = derive_stack(scheme, raw, tensor)
    modules = {}
    for name, tensor in list(raw.left.items()):
        module, _, leaf = name.rpartition(".")
        if leaf in _UNUSED:
            del raw.left[name]
        elif leaf in scheme.marks or (leaf == "weight" and tensor.dtype in scheme.marks):
            modules[module] = name
    for module, mark in modules.items():
        weight = scheme.derive(raw, module)
        if raw.left.setdefault(weight.name, weight) is not weight:
            raise CheckpointError(f"The checkpoint has both {weight.name!r} and {mark!r}.")
    return raw.left


def expected_tensor(scheme: Scheme, floats: TensorRef) -> TensorRef:
    """What `derive_tensors` would give for a linear module's weight, or a stack. It cannot be read."""
    form = scheme.form_of(floats.name.removesuffix(".weight"))
    if form is None:
        return floats
    shape = rows, inputs = floats.shape[-2:]
    matrix = replace(floats, shape=shape, dtype=E4M3, nbytes=rows * inputs)
    if form.format in BY_DTYPE:
        kind = BY_DTYPE["float16" if inputs % BY_DTYPE[form.format].block_values else form.format]
        matrix = replace(
            matrix, dtype=kind.dtype, nbytes=rows * inputs // kind.block_values * kind.block_bytes
        )
    elif form.format == "nvfp4":
        place = matrix.name, matrix.path, 0, rows * scaled_row_bytes("nvfp4", inputs), "nvfp4", shape
        matrix = Nvfp4Ref(*place, codes=matrix, block_scales=matrix, scale=matrix)
    else:
        block = form.block or (1, inputs)
        scales = replace(floats, dtype="float32", nbytes=4 * math.prod(grid_of(shape, block)))
        matrix = fp8_of(matrix, scales, form.format, block)
    return matrix if len(floats.shape) == 2 else stack_of(floats.name, [matrix] * floats.shape[0])


def _implied_method(settings: Settings, own_file: bool) -> str:
    """Older versions of the tools did not write their names."""
    if "quant_algo" in settings or "quantization" in settings:
        return "modelopt"
    if "config_groups" in settings or "sparsity_config" in settings:
        return "compressed-tensors"
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    if own_file and "w_bit" in settings:
        return "awq"
    if own_file and "bits" in settings:
        return "gptq"
    raise CheckpointError(
        f"{settings.origin} names no quant_method: {dict(settings)!r:.200}. Supported: {', '.join(_SCHEMES)}."
    )
