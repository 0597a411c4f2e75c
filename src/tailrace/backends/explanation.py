"""What a load would choose, and the memory that it would need, from a model's config alone."""

import math
from functools import partial
from typing import Any

from tailrace import host
from tailrace.backends.devices import on_chosen_device
from tailrace.backends.fallback import choose_backend
from tailrace.backends.mocker import WeightlessCheckpoint
from tailrace.backends.sizing import BYTES_PER_WEIGHT, wanted_context
from tailrace.checkpoint import Checkpoint, ModelConfig
from tailrace.config import LlmArgs
from tailrace.layers.weights import Weights
from tailrace.models import resolve_target
from tailrace.ops.reference import ReferenceStore

_KV_BYTES = {"int8": 36 / 32, "fp8": 1}


def explain(args: LlmArgs) -> dict[str, str]:
    return on_chosen_device(args, partial(_explain, WeightlessCheckpoint.open(args.model, args.revision)))


def _explain(checkpoint: Checkpoint, args: LlmArgs) -> dict[str, str]:
    config = checkpoint.config
    args, reason = choose_backend(checkpoint, args)
    lines = {"Architecture": config.architecture, "Device": args.device}
    if args.backend == "mocker":
        return lines | {"Served by": "the mocker", "Because": "The options ask for it.", "Weights": "none"}
    if args.backend == "autodeploy":
        from tailrace.backends.autodeploy.model import count_parameters

        size = count_parameters(checkpoint, args) * _bytes_per_weight(config, args)
        lines |= {"Served by": "autodeploy", "Because": reason or "The options ask for it."}
        lines |= {
            "Weights": f"about {host.format_bytes(int(size))}",
            "KV cache": "known after the self-check",
        }
    else:
        lines |= _of_target(checkpoint, args)
    return lines | ({"Free memory": host.format_bytes(host.free_memory())} if args.device == "cpu" else {})


def _of_target(checkpoint: Checkpoint, args: LlmArgs) -> dict[str, str]:
    config = checkpoint.config
    target, weights = resolve_target(config, args), _Imagined(config, args)
    model = target(config, weights)
    is_as_stored = checkpoint.is_gguf and not args.quantization and args.dtype == "auto"
    size = sum(each.nbytes for each in checkpoint.tensors().values()) if is_as_stored else weights.bytes
    lines = {
        "Served by": f"the native target {target.__name__}",
        "Because": f"The route of {config.architecture} supports this config with these options.",
        "Weights": f"about {host.format_bytes(int(size))}",
    }
    if hasattr(target, "task"):
        return lines
    context, is_single = wanted_context(args, model), size == weights.bytes and weights.each == 4
    token = (
        2 * math.prod(model.cache_shape) * _KV_BYTES.get(args.kv_cache_config.dtype, 4 if is_single else 2)
    )
    total = host.format_bytes(int(token * context))
    return lines | {"KV cache": f"{token:,.0f} bytes a token; {total} for one context of {context:,} tokens"}


def _bytes_per_weight(config: ModelConfig, args: LlmArgs) -> float:
    stored = config.get("dtype") or config.get("torch_dtype") or "float32"
    return BYTES_PER_WEIGHT.get(args.quantization or args.dtype) or BYTES_PER_WEIGHT.get(str(stored), 2)


class _Imagined(Weights):
    """Has whatever tensor a target asks for, and counts the matrices' bytes."""

    def __init__(self, config: ModelConfig, args: LlmArgs) -> None:
        super().__init__({}, ReferenceStore())
        self.each = _bytes_per_weight(config, args)
        self.bytes = 0.0
        quantization = config.value("quantization_config", dict[str, Any] | None, None) or {}
        is_kept = args.dtype == "auto" and not args.quantization
        bits = quantization.get("bits") if is_kept else None
        self._each_in_layers = BYTES_PER_WEIGHT.get(f"q{bits}_0", self.each)
        self._each_stacked = 17 / 32 if is_kept and quantization.get("quant_method") == "mxfp4" else self.each

    def matrix(
        self, outputs: Any, inputs: int, *, bias: bool = False, gated: bool = False, exact: bool = False
    ) -> None:
        for module, rows in outputs.items():
            self.bytes += (
                rows * inputs * (4 if exact else self._each_in_layers if ".layers." in module else self.each)
            )

    def stacked(self, name: str, count: int, outputs: int, inputs: int, *, gated: bool) -> list[None]:
        self.bytes += count * outputs * inputs * self._each_stacked
        return []

    def vector(self, name: str, *shape: int, plus: float = 0) -> None:
        self.bytes += 4 * math.prod(shape)
