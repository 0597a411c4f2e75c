"""A traced function over preallocated buffers, replayed by C++ without the GIL."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tailrace.ops.cpu import _native
from tailrace.ops.cpu.device import CpuDevice, reserve
from tailrace.ops.cpu.graph import Node, Tracer, Value, fuse, keep_wanted_rows
from tailrace.ops.interface import Batch, Floats, Ops, Tensor

CACHE_LINE_FLOATS = 16


class Plan:
    """What a run returns lies in the plan's buffers, and holds until its next run."""

    def __init__(self, device: CpuDevice, nodes: list[Node], output: Value, max_rows: int) -> None:
        buffers = _assign_buffers(nodes, output, max_rows)

        def array(value: Value) -> Floats:
            return buffers[value.node][:, value.start : value.start + value.width]

        self.max_rows = max_rows
        self.nodes = [node for node in nodes if node.op != "input"]
        self._inputs = [array(node.value) for node in nodes if node.op == "input"]
        self._output = array(output)
        self._segment = _native.Segment(device.native)
        for node in self.nodes:
            getattr(self._segment, node.op)(
                node.rows, array(node.value), *map(array, node.inputs), **node.settings
            )
        self.seconds: NDArray[np.float64] | None = None
        """Set it to zeros, one for each of `nodes`, and every run adds its times."""

    @classmethod
    def of_step(
        cls, device: CpuDevice, function: Callable[[Ops], Tensor], cache: _native.KvCache, max_rows: int
    ) -> "Plan":
        """For `run_step`."""
        tracer = Tracer(cache)
        output = function(tracer)
        return cls(device, *keep_wanted_rows(fuse(tracer.nodes, output), output), max_rows)

    @classmethod
    def of_rows(
        cls, device: CpuDevice, function: Callable[[Ops, Tensor], Tensor], width: int, max_rows: int
    ) -> "Plan":
        """For `run_rows`."""
        tracer = Tracer(None)
        output = function(tracer, tracer.input(width))
        return cls(device, fuse(tracer.nodes, output), output, max_rows)

    def run_step(self, batch: Batch) -> Floats:
        """The function's output for the batch's wanted rows."""
        self._segment.run(len(batch.ids), len(batch.wanted), *batch, seconds=self.seconds)
        return self._output[: len(batch.wanted)]

    def run_rows(self, x: Floats) -> Floats:
        self._inputs[0][: len(x)] = x
        self._segment.run(len(x), seconds=self.seconds)
        return self._output[: len(x)]


def _assign_buffers(nodes: list[Node], output: Value, max_rows: int) -> dict[Node, Floats]:
    """A buffer is used again once its last reader has run, so all layers share a few."""
    last_reader = {value.node: node for node in nodes for value in node.inputs}
    last_reader.pop(output.node, None)
    idle: defaultdict[int, list[Floats]] = defaultdict(list)
    buffers: dict[Node, Floats] = {}
    for node in nodes:
        # An odd number of cache lines to a row, so that a column's values spread over the cache's sets.
        stride = (-(-node.width // CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS
        buffers[node] = idle[node.width].pop() if idle[node.width] else reserve(max_rows, stride, np.float32)
        for source in dict.fromkeys(value.node for value in node.inputs):
            if last_reader.get(source) is node:
                idle[source.width].append(buffers[source])
    return buffers
