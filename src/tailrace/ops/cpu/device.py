"""The CPU device: its instruction set and its thread pool."""

import logging
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tailrace import host
from tailrace.errors import ConfigError
from tailrace.ops.cpu import _native
from tailrace.ops.cpu.self_test import find_fault
from tailrace.ops.interface import CacheShape

logger = logging.getLogger(__name__)

BLOCK_SIZE = _native.BLOCK
instruction_sets = _native.instruction_sets

KV_FORMATS = {
    "float32": _native.Format.float32,
    "float16": _native.Format.float16,
    "int16": _native.Format.int16,
    "int8": _native.Format.q8_0,
}

# The instruction sets that have failed their self-test. This process does not choose them again.
_failed_sets: set[str] = set()

# Models that ask for the same number of threads share one pool.
_pools: weakref.WeakValueDictionary[int, _native.ThreadPool] = weakref.WeakValueDictionary()
_pools_lock = threading.Lock()


def _abandon_pools() -> None:
    """A forked child has none of their threads, so it can neither use the pools nor stop them."""
    global _pools_lock
    _pools_lock = threading.Lock()
    for pool in list(_pools.values()):
        pool.keep_for_ever()
    _pools.clear()


os.register_at_fork(after_in_child=_abandon_pools)


class CpuDevice:
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        available = instruction_sets()
        forced = instruction_set or os.environ.get("TAILRACE_ISA")
        self._is_forced = bool(forced)
        self.instruction_set = forced or next(each for each in available if each not in _failed_sets)
        if self.instruction_set not in available:
            raise ConfigError(
                f"TAILRACE_ISA={self.instruction_set!r} cannot run here. "
                f"This processor has: {', '.join(available)}."
            )
        self.threads = threads
        with _pools_lock:
            pool = _pools[threads] = _pools.get(threads) or _native.ThreadPool(threads, host.numa_nodes())
        self.native = _native.Device(self.instruction_set, pool)
        self.has_int16 = self.native.has_int16

    def passes_self_test(
        self,
        formats: Iterable[str],
        kv_dtypes: Iterable[str],
        has_row_attention: bool = False,
        agree: Callable[[str | None], str | None] | None = None,
    ) -> bool:
        """Runs the kernel self-test. If it fails, the caller makes a new device, which tries the next ISA.

        It raises if the instruction set was forced, or is the last. With several ranks, `agree` turns this
        process's result into the first failure that any rank found.
        """
        name = self.instruction_set
        fault = find_fault(name, formats, kv_dtypes, has_row_attention)
        if (fault := agree(fault) if agree else fault) is None:
            return True
        reason = f"The {name} kernels failed their self-test: {fault}."
        if self._is_forced:
            raise ConfigError(f"{reason} Unset TAILRACE_ISA to let another instruction set be chosen.")
        others = [each for each in instruction_sets() if each != name and each not in _failed_sets]
        if not others:
            raise ConfigError(f"{reason} This processor has no other instruction set that passes.")
        _failed_sets.add(name)
        logger.warning("%s Taking the next instruction set, %s.", reason, others[0])
        return False

    def measure_limits(self, memory_bytes: int) -> tuple[float, float, float]:
        """Returns the peak memory bandwidth in bytes/s, the peak FLOP/s, and the peak int8 op/s."""
        return _native.measure_limits(self.native, memory_bytes)

    @staticmethod
    def block_bytes(shape: CacheShape, dtype: str) -> int:
        return _native.KvCache.block_bytes(*shape, KV_FORMATS[dtype])

    @staticmethod
    def kv_cache(shape: CacheShape, dtype: str, blocks: int) -> _native.KvCache:
        return _native.KvCache(*shape, KV_FORMATS[dtype], blocks)


def reserve(rows: int, columns: int, dtype: DTypeLike) -> NDArray[Any]:
    """Returns page-aligned zeros that take physical memory only where they are touched."""
    pages = mmap.mmap(-1, rows * columns * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, dtype).reshape(rows, columns)
