"""Measures the GPU's roofline with torch's kernels."""

from collections.abc import Callable

import torch

from tailrace.ops.cuda.cache import FP8
from tailrace.ops.cuda.device import CudaDevice

REPEATS = 10


def measure(device: CudaDevice) -> tuple[float, float, float]:
    """Returns the peak memory bandwidth in bytes/s, the peak 16-bit FLOP/s, and the peak FP8 FLOP/s."""
    is_gpu = device.place.type == "cuda"
    side, read_bytes = (8192, min(2**31, device.free_bytes() // 4)) if is_gpu else (128, 2**22)

    def best_rate(amount: int, call: Callable[[], object]) -> float:
        call()
        return amount / min(device.time([call] * REPEATS))

    # Random, because a GPU multiplies zeros faster.
    memory = torch.randn(read_bytes // 4, device=device.place)
    a, b = torch.randn(2, side, side, device=device.place, dtype=torch.bfloat16)
    float_rate = byte_rate = best_rate(2 * side**3, lambda: a @ b.T)
    if is_gpu and device.has_fp8:
        a8, b8, one = a.to(FP8), b.to(FP8), torch.ones((), device=device.place)
        byte_rate = best_rate(
            2 * side**3, lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype, use_fast_accum=True)
        )
    return best_rate(memory.nbytes, memory.sum), float_rate, byte_rate
