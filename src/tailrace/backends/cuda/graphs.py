"""Decode steps as CUDA graphs: one call in place of hundreds of launches."""

from bisect import bisect_left
from collections.abc import Callable

from tailrace.config import CudaGraphConfig
from tailrace.ops.cuda import CudaDevice, Plan, StepShape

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

    def capture(self, device: CudaDevice, plan: Plan) -> None:
        """The step tables must hold padding rows alone, because capturing runs the launches."""
        for size in self.sizes:
            self.replays[size] = device.capture(plan.launches(StepShape(size, size, size)))

    def size_for(self, rows: int) -> int:
        """0 if no graph serves."""
        index = bisect_left(self.sizes, rows)
        return (
            self.sizes[index] if index < len(self.sizes) and (self._pads or self.sizes[index] == rows) else 0
        )
