"""Dense models against the GPU's limits, and our matrix product against cuBLAS."""

import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu import cells
from benchmarks.gpu.driver import Driver
from benchmarks.gpu.shapes import RandomCheckpoint
from tailrace.backends.cuda import CudaBackend
from tailrace.backends.interface import Limits
from tailrace.config import LlmArgs
from tailrace.ops.cuda import CudaDevice, open_device
from tailrace.ops.cuda.device import IS_INTERPRETED, run_all
from tailrace.ops.cuda.matmul import Matmuls
from tailrace.ops.cuda.store import CudaMatrix

PRODUCT_ROWS = (1, 17) if IS_INTERPRETED else (1, 16, 64, 192, 4096)


# The profiler holds every launch, so it watches a shorter run.
PROFILED_TOKENS = 200


def idle_share(run: Callable[[], object]) -> float:
    """Of the time from the first kernel to the last, how much had none running."""
    kind = "CPU" if IS_INTERPRETED else "CUDA"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        torch.ones(1, device=kind.lower())
        run()
    spans = [each.time_range for each in profile.events() if each.device_type.name == kind]
    starts, ends = np.array(sorted((span.start, span.end) for span in spans), float).T
    gaps = starts[1:] - np.maximum.accumulate(ends)[:-1]
    return float(gaps.clip(min=0).sum() / (ends.max() - starts[0]))


def main() -> None:
    device, limits = open_device(), cells.card_limits()
    for model in cells.MODELS:
        if model.quantization != "fp8" or device.has_fp8:
            measure(device, model, limits)
            gc.unfreeze()
            gc.collect()
            torch.cuda.empty_cache()


def measure(device: CudaDevice, model: cells.Model, limits: Limits) -> None:
    args = LlmArgs.parse(
        {
            "model": model.name,
            "quantization": model.quantization,
            "max_batch_size": max(workload.requests for workload, _ in model.cells),
            "kv_cache_config": {"free_gpu_memory_fraction": 0.9, "max_reuse_bytes": 0},
        }
    )
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = RandomCheckpoint(model.config, Path(folder))
        checkpoint.write_matrices(device.place)
        began = time.perf_counter()
        backend = CudaBackend(checkpoint, args, device)
    print(f"\nLoaded in {time.perf_counter() - began:.0f} s: {backend.info.summary}")
    gc.freeze()
    driver = Driver(backend, args)
    try:
        driver.generate([[1] * 9], 2)
        cells.print_heading("Tailrace", "Tokens/s", "Of the limit", "Target", "Idle")
        for workload, target in model.cells:
            prompts = partial(workload.fresh_prompts, backend.info.vocab_size)
            timings = [
                driver.generate(prompts(), workload.new_tokens) for _ in range(cells.rounds_of(workload))
            ]
            idle = idle_share(partial(driver.generate, prompts(), min(workload.new_tokens, PROFILED_TOKENS)))
            cells.print_row(*cells.speed_cells(model, workload, timings, limits), target, f"{idle:.1%}")
        if model.quantization is None:
            compare_products(device, backend)
    finally:
        driver.engine.shutdown()


def compare_products(device: CudaDevice, backend: CudaBackend) -> None:
    """On each layer's matrix in turn, so that the L2 cache holds none. Only ours also gates."""
    by_shape: dict[tuple[int, int], list[Any]] = {}
    for node in backend.runner.forward.nodes:
        if node.op == "linear":
            matrix = node.settings["matrix"]
            by_shape.setdefault((matrix.inputs, matrix.channels), []).append(matrix)
    cells.print_heading("Our speed / cuBLAS's", *(f"{rows} rows" for rows in PRODUCT_ROWS))
    layer = np.zeros((len(PRODUCT_ROWS), 2))
    for (inputs, channels), matrices in by_shape.items():
        seconds = np.array([product_seconds(device, matrices, rows) for rows in PRODUCT_ROWS])
        print_ratios(f"{inputs} to {channels}", seconds)
        layer += seconds
    print_ratios("A layer's products", layer)


def product_seconds(device: CudaDevice, matrices: list[CudaMatrix], rows: int) -> list[float]:
    """Ours and cuBLAS's, for one matrix."""
    products, weights = Matmuls(device, matrices, rows), [each.packed.codes.T for each in matrices]
    x = torch.randn(rows, weights[0].shape[0], device=device.place, dtype=weights[0].dtype)
    y = device.empty(rows, weights[0].shape[1], dtype=x.dtype)
    ours = partial(run_all, [launch for each in matrices for launch in products.launches(y, x, each, rows)])
    times = device.time([ours, lambda: [torch.mm(x, each, out=y) for each in weights]] * 4)
    return [min(times[index::2]) / len(matrices) for index in (0, 1)]


def print_ratios(name: str, seconds: Any) -> None:
    cells.print_row(name, *(f"{theirs / ours:.2f}× ({ours * 1e6:,.0f} µs)" for ours, theirs in seconds))
