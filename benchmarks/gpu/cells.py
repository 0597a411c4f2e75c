"""The table's rows, and the GPU's limit for each."""

import math
from typing import Any, NamedTuple

import msgspec

from benchmarks.gpu.shapes import LLAMA_1B, LLAMA_8B, TOY, matrix_shapes
from benchmarks.limits import limit_tokens_per_second
from benchmarks.models import Shape
from benchmarks.workers.protocol import Timing
from benchmarks.workloads import Workload
from tailrace.backends import measure_limits
from tailrace.backends.interface import Limits
from tailrace.ops.cuda.device import IS_INTERPRETED

BYTES_PER_WEIGHT = {None: 2, "fp8": 1, "q8_0": 34 / 32, "q4_0": 18 / 32}


class Model(NamedTuple):
    name: str
    config: dict[str, Any]
    cells: list[tuple[Workload, str]]
    """Each with its target, as a share of the limit."""
    quantization: str | None = None

    def shrunk(self) -> "Model":
        cells = [
            (Workload(min(each.requests, 2), 9, min(each.new_tokens, 3), each.counted), target)
            for each, target in self.cells
        ]
        return self._replace(config=TOY, cells=cells)


_DECODE = Workload(1, 16, 257, "steps")
MODELS = [
    Model("1B", LLAMA_1B, [(_DECODE, "65%")]),
    Model(
        "8B",
        LLAMA_8B,
        [
            (_DECODE, "85%"),
            (Workload(1, 4096, 1, "prompt"), "75%"),
            (Workload(192, 1000, 1000, "output"), "80%"),
        ],
    ),
    *(Model(f"8B {format}", LLAMA_8B, [(_DECODE, "")], format) for format in ("fp8", "q8_0", "q4_0")),
]
if IS_INTERPRETED:
    MODELS = [model.shrunk() for model in MODELS]


def card_limits() -> Limits:
    limits = measure_limits(device="cuda")
    print(
        f"Measured: {limits.read_bytes_per_s / 1e9:,.0f} GB/s read; {limits.float_ops_per_s / 1e12:,.1f} T "
        f"16-bit and {limits.int8_ops_per_s / 1e12:,.1f} T 8-bit operations a second."
    )
    return limits


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def speed_cells(model: Model, workload: Workload, timings: list[Timing], limits: Limits) -> list[str]:
    """The name, the median tokens per second, and their share of the limit."""
    config, table = model.config, model.config["vocab_size"] * model.config["hidden_size"]
    layers = config["num_hidden_layers"] * sum(map(math.prod, matrix_shapes(config).values()))
    per_weight = BYTES_PER_WEIGHT[model.quantization]
    limit = limit_tokens_per_second(
        limits,
        msgspec.convert(config, Shape),
        workload,
        weight_bytes=int(layers * per_weight + table * (2 if model.quantization == "fp8" else per_weight)),
        quantized=model.quantization == "fp8",
        kv_value_bytes=2,
    )
    rate = sorted(map(workload.tokens_per_second, timings))[len(timings) // 2]
    return [f"{model.name}: {workload.describe()}", f"{rate:,.0f}", f"{rate / limit:.0%}"]


def rounds_of(workload: Workload) -> int:
    return 1 if IS_INTERPRETED or workload.requests > 1 else 5
