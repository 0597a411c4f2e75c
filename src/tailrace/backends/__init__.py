"""A backend runs one scheduled step and returns the sampled tokens. Each is imported only when chosen."""

from tailrace.backends.interface import Backend, Limits
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs


def load_backend(checkpoint: Checkpoint, args: LlmArgs) -> Backend:
    from tailrace.backends.native import NativeBackend

    return NativeBackend(checkpoint, args)


def measure_limits(threads: int | None = None) -> Limits:
    """Takes a second or two, and wants a quiet machine."""
    from tailrace import host
    from tailrace.ops.cpu import CpuDevice

    device = CpuDevice(threads or host.default_threads()[0])
    return Limits(*device.measure_limits(min(2**30, host.free_memory() // 4)))
