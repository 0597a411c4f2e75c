"""The ops on our C++ kernels: traced into a `Plan`, or called one at a time through `EagerOps`."""

from tailrace.ops.cpu.device import BLOCK_SIZE, CpuDevice, instruction_sets
from tailrace.ops.cpu.ops import CpuCache, EagerOps
from tailrace.ops.cpu.plan import Plan, Trace
from tailrace.ops.cpu.store import CpuStore

__all__ = ["BLOCK_SIZE", "CpuCache", "CpuDevice", "CpuStore", "EagerOps", "Plan", "Trace", "instruction_sets"]
