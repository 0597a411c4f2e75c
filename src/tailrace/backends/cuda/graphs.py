"""Decode steps as CUDA graphs: one call in place of hundreds of launches."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from tailrace.config import CudaGraphConfig
from tailrace.ops.cuda import CudaDevice, Plan, StepShape
from tailrace.ops.cuda.adapters import AdapterTables

DEFAULT_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


def graph_sizes(config: CudaGraphConfig | None, slots: int) -> list[int]:
    """In order. A size that no batch can reach gives way to the largest that one can."""
    if config is None:
        return []
    largest = min(slots, config.max_batch_size or max(config.batch_sizes or DEFAULT_SIZES))
    return sorted({largest, *(size for size in config.batch_sizes or DEFAULT_SIZES if size < largest)})


class DecodeGraphs:
    def __init__(self, config: CudaGraphConfig | None, slots: int) -> None:
        self.sizes = graph_sizes(config, slots)
        self._pads = config is not None and config.enable_padding
        self.replays: dict[int, Callable[[], None]] = {}
        self.adapted_replays: dict[int, Callable[[], None]] = {}

    def capture(self, device: CudaDevice, plan: Plan) -> None:
        """The step tables must hold padding rows alone, because capturing runs the launches."""
        for size in self.sizes:
            self.replays[size] = device.capture(plan.launches(StepShape(size, size, size)))

    def capture_adapted(self, device: CudaDevice, plan: Plan, adapters: AdapterTables) -> None:
        """A second set, so that steps with no adapter pay nothing."""
        nothing = np.zeros(0, np.int32)
        for size in self.sizes:
            shape = StepShape(size, size, size, adapter_tiles=adapters.write([], nothing, nothing, size))
            self.adapted_replays[size] = device.capture(plan.launches(shape))

    def size_for(self, rows: int) -> int:
        """0 if no graph serves."""
        index = bisect_left(self.sizes, rows)
        return (
            self.sizes[index] if index < len(self.sizes) and (self._pads or self.sizes[index] == rows) else 0
        )
