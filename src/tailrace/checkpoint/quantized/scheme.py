"""Tells from the small files how a checkpoint was quantized, and so how to read its tensors."""

from collections.abc import Callable, Mapping

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.quantized.compressed_tensors import CompressedTensors
from tailrace.checkpoint.quantized.fp8 import Fp8, ModelOpt
from tailrace.checkpoint.quantized.grouped import Awq, Gptq
from tailrace.checkpoint.quantized.raw import RawTensors, Scheme, require
from tailrace.checkpoint.tensor import TensorRef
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
    require(settings.origin, "quant_method", method, *_SCHEMES)
    return _SCHEMES[method](settings)


def derive_tensors(scheme: Scheme, tensors: Mapping[str, TensorRef]) -> dict[str, TensorRef]:
    """Puts one `<module>.weight` in place of the tensors of each quantized module."""
    raw = RawTensors(tensors)
    modules = {}
    for name, tensor in tensors.items():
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
