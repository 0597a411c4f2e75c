"""What a load would choose, and the memory that it would need, from a model's config alone."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tailrace import host
from tailrace.backends.devices import on_chosen_device
from tailrace.backends.fallback import choose_backend
from tailrace.backends.imagined import ImaginedWeights
from tailrace.backends.mocker import WeightlessCheckpoint
from tailrace.backends.prediction import prediction_of
from tailrace.backends.sizing import BYTES_PER_WEIGHT, wanted_context
from tailrace.checkpoint import Checkpoint, ModelConfig, TensorRef
from tailrace.config import LlmArgs
from tailrace.layers.prediction import Prediction
from tailrace.layers.shard import Shard
from tailrace.models import resolve_target
from tailrace.models.target import Target
from tailrace.ops.caches import CacheLayout
from tailrace.ops.graph import Tracer
from tailrace.ops.interface import Floats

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
    is_here = args.device == "cpu" and args.orchestrator_type is None
    return lines | ({"Free memory": host.format_bytes(host.free_memory())} if is_here else {})


def _of_target(checkpoint: Checkpoint, args: LlmArgs) -> dict[str, str]:
    config = checkpoint.config
    target, weights = resolve_target(config, args), _Scales(config, args)
    model = target(config, imagined := ImaginedWeights(config, weights))
    prediction = prediction_of(model, imagined, args)
    is_as_stored = checkpoint.is_gguf and not args.quantization and args.dtype == "auto"
    size = (
        sum(each.nbytes for each in checkpoint.tensors().values()) - weights.table_bytes
        if is_as_stored
        else weights.bytes
    )
    lines = {
        "Served by": f"the native target {target.__name__}",
        "Because": f"The route of {config.architecture} supports this config with these options.",
        "Weights": f"about {host.format_bytes(int(size))}",
    }
    if hasattr(target, "task"):
        return lines
    if weights.table_bytes:
        place = "read from the files as it is needed" if args.device == "cpu" else "beside the weights"
        lines["N-gram table"] = f"about {host.format_bytes(int(weights.table_bytes))}, {place}"
    is_single = not is_as_stored and weights.each == 4
    number_bytes = _KV_BYTES.get(args.kv_cache_config.dtype, 4 if is_single else 2)
    context = wanted_context(args, model)
    if args.world_size == 1:
        return lines | _of_cache([_cache_bytes(model, prediction, context, number_bytes)], context)
    # Within a stage the first rank has the most, and every rank's pool is counted like the largest.
    parts, caches = [], []
    for rank in range(0, args.world_size, args.tensor_parallel_size):
        own = _Scales(config, args)
        model = target(config, ImaginedWeights(config, own, Shard(rank, *args.parallel_sizes.values())))
        parts.append(size * own.bytes / weights.bytes)
        caches += [_cache_bytes(model, None, context, number_bytes)] * args.tensor_parallel_size
    lines["Ranks"] = (
        f"{args.layout}, as {'Ray actors' if args.orchestrator_type else 'local processes'} over "
        f"{'NCCL' if args.device == 'cuda' else 'gloo'}; the largest holds about "
        f"{host.format_bytes(int(max(parts)))} of the weights, and each an equal part of the KV cache"
    )
    return lines | _of_cache(caches, context)


class _CacheBytes(NamedTuple):
    token: float
    fixed: float
    has_states: bool


def _cache_bytes(
    model: Target, prediction: Prediction | None, context: int, number_bytes: float
) -> _CacheBytes:
    tracer = Tracer()
    model.forward(tracer, model.embed(tracer))
    if prediction is not None:
        prediction.predict(tracer, tracer.given(prediction.width), model.embed(tracer))
    layout = CacheLayout.of(tracer.nodes, model.cache_shape, context)
    token = number_bytes * (2 * math.prod(layout.whole_shape) + layout.row_numbers(context) / context)
    fixed = layout.state_bytes + number_bytes * 2 * math.prod(layout.windowed_shape) * layout.window
    return _CacheBytes(token, fixed, bool(layout.states))


def _of_cache(ranks: Sequence[_CacheBytes], context: int) -> dict[str, str]:
    token, fixed = (len(ranks) * max(sizes) for sizes in zip(*(each[:2] for each in ranks), strict=True))
    kind = "recurrent state" if ranks[0].has_states else "windows"
    also = f", and {host.format_bytes(int(fixed))} of {kind} for each sequence" if fixed else ""
    total = host.format_bytes(int(token * context + fixed))
    return {"KV cache": f"{token:,.0f} bytes a token{also}; {total} for one context of {context:,} tokens"}


def _bytes_per_weight(config: ModelConfig, args: LlmArgs) -> float:
    keys = {**config.value("text_config", dict[str, Any], {}), **config}
    stored = keys.get("dtype") or keys.get("torch_dtype") or "float32"
    return BYTES_PER_WEIGHT.get(args.quantization or args.dtype) or BYTES_PER_WEIGHT.get(str(stored), 2)


class _Shape(NamedTuple):
    inputs: int
    outputs: int


class _Scales:
    """A store that only counts bytes."""

    def __init__(self, config: ModelConfig, args: LlmArgs) -> None:
        self.each = _bytes_per_weight(config, args)
        self.bytes = self.table_bytes = 0.0
        quantization = config.value("quantization_config", dict[str, Any] | None, None) or {}
        is_kept = args.dtype == "auto" and not args.quantization
        bits = quantization.get("bits") if is_kept else None
        self._each_in_layers = BYTES_PER_WEIGHT.get(f"q{bits}_0", self.each)
        self._each_mxfp4 = 17 / 32 if is_kept else self.each

    def matrix(
        self,
        parts: Sequence[TensorRef],
        bias: Floats | None = None,
        *,
        gated: bool = False,
        exact: bool = False,
    ) -> _Shape:
        for part in parts:
            each = self._each_in_layers if ".layers." in part.name else self.each
            if part.dtype == "mxfp4":
                each = self._each_mxfp4
            self.bytes += math.prod(part.shape) * (4 if exact else each)
        return _Shape(parts[0].shape[1], sum(part.shape[0] for part in parts) // (1 + gated))

    def table(self, parts: Sequence[TensorRef]) -> _Shape:
        self.table_bytes += sum(part.nbytes for part in parts)
        return _Shape(parts[0].shape[1], 0)

    def vector(self, values: Floats) -> Floats:
        self.bytes += values.nbytes
        return values
