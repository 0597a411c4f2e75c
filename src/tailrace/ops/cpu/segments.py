"""One rank's plan: native segments, with a collective between each two."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from tailrace.ops.cpu import _native
from tailrace.ops.cpu.device import CpuDevice, reserve
from tailrace.ops.cpu.ops import CpuCache, append_op
from tailrace.ops.graph import EXCHANGES, Node, Rows
from tailrace.ops.interface import Floats

if TYPE_CHECKING:
    from tailrace.ops.collectives import Communicator

Placed = tuple[Node, list[Floats]]
"""A node with its output, then its inputs."""


class Segments:
    """Runs as one `Segment` does, but takes no timers."""

    def __init__(
        self, device: CpuDevice, nodes: Sequence[Placed], cache: CpuCache | None, communicator: "Communicator"
    ) -> None:
        self._parts: list[Callable[..., None]] = []
        scratches: dict[tuple[int, ...], list[Floats]] = {}
        for is_native, run in groupby(nodes, lambda each: _is_native(each[0])):
            if is_native:
                segment = _native.Segment(device.native)
                for node, arrays in run:
                    append_op(segment, node.op, node.rows, arrays, node.settings, cache)
                self._parts.append(segment.run)
                continue
            for node, arrays in run:
                if node.op in EXCHANGES:
                    call = communicator.exchange(node, *arrays)
                else:
                    call = _OwnExperts(device, node, arrays, scratches).run
                self._parts.append(partial(_on_rows, call, node.rows))

    def run(self, tokens: int, wanted: int = 0, *batch: Any, seconds: object = None, **adapters: Any) -> None:
        assert seconds is None
        for part in self._parts:
            part(tokens, wanted, *batch, **adapters)


def _is_native(node: Node) -> bool:
    return node.op not in EXCHANGES and not (node.op == "experts" and "first" in node.settings)


def _on_rows(call: Callable[[int], None], kind: Rows, tokens: int, wanted: int, *_: Any, **__: Any) -> None:
    if rows := tokens if kind == Rows.tokens else wanted:
        call(rows)


class _OwnExperts:
    """Expert parallelism. The kernel cannot skip an expert, so each local (token, expert) pair is a row."""

    def __init__(
        self,
        device: CpuDevice,
        node: Node,
        arrays: list[Floats],
        scratches: dict[tuple[int, ...], list[Floats]],
    ) -> None:
        self._y, self._x, self._choices = arrays
        self._first, self._held = node.settings["first"], len(node.settings["down"])
        self._chosen = self._choices.shape[1] // 2
        most_pairs, width = shape = len(self._x) * self._chosen, node.width
        if shape not in scratches:
            scratches[shape] = [reserve(most_pairs, each, np.float32) for each in (width, width, 2)]
        self._pairs = scratches[shape]
        self._segment = _native.Segment(device.native)
        settings = {name: each for name, each in node.settings.items() if name not in ("first", "total")}
        append_op(self._segment, "experts", Rows.tokens, self._pairs, settings, None)

    def run(self, rows: int) -> None:
        outputs, inputs, choices = self._pairs
        experts = self._choices[:rows, : self._chosen] - self._first
        places, tokens = np.nonzero(((experts >= 0) & (experts < self._held)).T)
        self._y[:rows] = 0
        if not (count := len(tokens)):
            return
        inputs[:count] = self._x[tokens]
        choices[:count, 0] = experts[tokens, places]
        choices[:count, 1] = self._choices[tokens, self._chosen + places]
        self._segment.run(count)
        # In the order of each token's own choices, which no other token can change.
        edges = np.searchsorted(places, np.arange(self._chosen + 1))
        with np.errstate(all="ignore"):
            for pairs in map(slice, edges[:-1], edges[1:]):
                self._y[tokens[pairs]] += outputs[pairs]
