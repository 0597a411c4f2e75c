"""Dense models against the card's limits, and our matrix product against cuBLAS."""

import gc
import math
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu import cells
from benchmarks.gpu.driver import Driver
from benchmarks.gpu.shapes import RandomCheckpoint
from tailrace.backends.cuda import CudaBackend
from tailrace.backends.interface import Limits, Step
from tailrace.config import LlmArgs
from tailrace.ops.cuda import CudaDevice, open_device
from tailrace.ops.cuda.launch import IS_INTERPRETED, run_all
from tailrace.ops.cuda.products import Products

PRODUCT_ROWS = (1, 17) if IS_INTERPRETED else (1, 16, 64, 192, 4096)


class WatchedBackend(CudaBackend):
    """Marks on the card where each step starts and ends. What lies between two steps is idle time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.marks: list[Any] = []

    def submit(self, step: Step) -> None:
        self._mark()
        super().submit(step)
        self._mark()

    def idle_share(self) -> float:
        if IS_INTERPRETED:
            times = self.marks
        else:
            torch.cuda.synchronize()
            times = [self.marks[0].elapsed_time(mark) for mark in self.marks]
        spans = np.diff(times)
        return float(spans[1::2].sum() / spans.sum())

    def _mark(self) -> None:
        if IS_INTERPRETED:
            self.marks.append(time.perf_counter())
        else:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()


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
        backend = WatchedBackend(checkpoint, args, device)
    print(f"\nLoaded in {time.perf_counter() - began:.0f} s: {backend.info.summary}")
    gc.freeze()
    driver = Driver(backend, args)
    try:
        driver.generate([[1] * 9], 2)
        cells.print_heading("Tailrace", "Tokens/s", "Of the limit", "Target", "Idle between steps")
        for workload, target in model.cells:
            timings = []
            for _ in range(cells.rounds_of(workload)):
                backend.marks.clear()
                prompts = np.random.randint(
                    backend.info.vocab_size, size=(workload.requests, workload.prompt_tokens)
                )
                timings.append(driver.generate(prompts.tolist(), workload.new_tokens))
            cells.print_row(
                *cells.speed_cells(model, workload, timings, limits), target, f"{backend.idle_share():.1%}"
            )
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
    for (inputs, channels), matrices in by_shape.items():
        products, dtype, ratios = (
            Products(device, matrices, max(PRODUCT_ROWS)),
            matrices[0].packed.codes.dtype,
            [],
        )
        for rows in PRODUCT_ROWS:
            x = torch.randn(rows, inputs, device=device.place, dtype=dtype)
            y = device.empty(rows, channels, dtype=dtype)
            ours = [partial(run_all, products.launches(y, x, each, rows)) for each in matrices]
            theirs = [partial(torch.mm, x, each.packed.codes.T, out=y) for each in matrices]
            seconds = [
                min(statistics.median(device.time(calls)) for _ in range(3)) for calls in (ours, theirs)
            ]
            ratios.append(f"{seconds[1] / seconds[0]:.2f}× ({math.ceil(seconds[0] * 1e6):,} µs)")
        cells.print_row(f"{inputs} to {channels}", *ratios)
