"""What NVIDIA's ModelOpt exports: FP8, NVFP4, and a mixture of them by module."""

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.quantized.fp4 import nvfp4_ref
from tailrace.checkpoint.quantized.fp8 import block_fp8_ref, fp8_ref
from tailrace.checkpoint.quantized.raw import E4M3, Exclusions, Form, RawTensors, require, section
from tailrace.checkpoint.scaled import FP8_BLOCK, NVFP4_BLOCK
from tailrace.checkpoint.tensor import TensorRef

_BLOCK = FP8_BLOCK, FP8_BLOCK
_FORMS = {
    "FP8": Form("fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Form("fp8"),
    "FP8_PB_WO": Form("block_fp8", _BLOCK),
    "FP8_BLOCK_SCALES": Form("block_fp8", _BLOCK),
    "NVFP4": Form("nvfp4"),
    "W4A16_NVFP4": Form("nvfp4"),
}
_MIXED = "MIXED_PRECISION"


class ModelOpt:
    """The KV cache's settings are not read, since its type is an option and it is scaled at run time."""

    marks: tuple[str, ...] = ("weight_scale", "weight_scale_2", E4M3)

    def __init__(self, settings: Settings) -> None:
        if "quantization" in settings:  # As in hf_quant_config.json.
            settings = section(settings, "quantization")
        self._common = _read_form(settings, _MIXED)
        layers = section(settings, "quantized_layers")
        self._by_module = {name: _read_form(section(layers, name)) for name in layers}
        self._excluded = Exclusions(settings, "exclude_modules", "ignore")

    def derive(self, raw: RawTensors, module: str) -> TensorRef:
        """By the tensors, since the settings name modules as transformers does, and the files may not."""
        if raw.type_of(f"{module}.weight") == "U8" or f"{module}.weight_scale_2" in raw.left:
            return nvfp4_ref(raw, module, "weight", "weight_scale_2", divides=False)
        if (inverse := f"{module}.weight_scale_inv") in raw.left:
            return block_fp8_ref(raw, module, _BLOCK, inverse)
        scales, form = raw.left.get(f"{module}.weight_scale"), self.form_of(module)
        if scales is not None and (len(scales.shape) == 4 or (form and form.block)):
            return block_fp8_ref(raw, module, _BLOCK, scales.name)
        return fp8_ref(raw, module, quantizes_inputs=True)

    def form_of(self, module: str) -> Form | None:
        # A layer's experts may be listed together.
        for name in module, "".join(module.partition(".experts")[:2]):
            if name in self._by_module:
                return self._by_module[name]
        return None if module in self._excluded else self._common


def _read_form(settings: Settings, *others: str) -> Form | None:
    # Null means that only the KV cache was calibrated.
    name = (settings.value("quant_algo", str | None) or "").upper()
    require(settings.origin, "quant_algo", name, "", *_FORMS, *others)
    if (form := _FORMS.get(name)) and form.format != "fp8":
        size = FP8_BLOCK if form.block else NVFP4_BLOCK
        require(settings.origin, "group_size", settings.value("group_size", int | None, None), None, size)
    return form
