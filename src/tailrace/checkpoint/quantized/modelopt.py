"""FP8 checkpoints from NVIDIA's Model Optimizer."""

from tailrace.checkpoint.quantized.fp8 import STORED_TYPE, fp8_ref
from tailrace.checkpoint.quantized.options import require, section
from tailrace.checkpoint.quantized.raw import RawTensors
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.tensor import TensorRef


class ModelOpt:
    marks: tuple[str, ...] = ("weight_scale", STORED_TYPE)

    def __init__(self, settings: Settings) -> None:
        if "quantization" in settings:  # As in hf_quant_config.json.
            settings = section(settings, "quantization")
        # Null means that only the KV cache was calibrated.
        name = settings.value("quant_algo", str | None)
        require(
            settings.origin, "quant_algo", name and name.upper(), None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN"
        )

    def derive(self, raw: RawTensors, module: str) -> TensorRef:
        return fp8_ref(raw, module, quantizes_inputs=True)
