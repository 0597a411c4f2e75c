"""The ops on Triton kernels over torch tensors: traced into a `Plan`, which lists a step's launches."""

from tailrace.ops.cuda.cache import BLOCK_SIZE, KvCache, Pools, StepMetadata, StepShape
from tailrace.ops.cuda.device import CudaDevice, open_device
from tailrace.ops.cuda.plan import Plan, Trace
from tailrace.ops.cuda.sequences import Sequences
from tailrace.ops.cuda.store import CudaStore

__all__ = [
    "BLOCK_SIZE",
    "CudaDevice",
    "CudaStore",
    "KvCache",
    "Plan",
    "Pools",
    "Sequences",
    "StepMetadata",
    "StepShape",
    "Trace",
    "open_device",
]
