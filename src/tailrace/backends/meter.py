"""Counts what steps ask for, and prices it in bytes and operations when somebody wants to know."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from tailrace.backends.interface import OpProfile, Work
from tailrace.backends.slots import StepRows
from tailrace.ops import Matrix
from tailrace.ops.graph import Node, Rows


class Meter:
    def __init__(
        self,
        forward: list[Node],
        logits: list[Node],
        position_bytes: float,
        work_per_row: Callable[[Matrix], Work],
    ) -> None:
        """`position_bytes` is the KV of one token in one layer."""
        self._rows_of: dict[Node, Rows] = {node: node.rows for node in forward}
        self._rows_of.update((node, Rows.wanted) for node in logits)
        self._position_bytes = position_bytes
        self._work_per_row = work_per_row
        self._rows: Counter[Rows] = Counter()
        self._passes: Counter[Rows] = Counter()
        # By window, where 0 is none: positions that rows attended to, and that chunks read.
        self._attended = {node.settings["window"]: 0 for node in forward if node.op == "paged_attention"}
        self._read = dict(self._attended)

    def record(self, rows: StepRows) -> None:
        tokens = len(rows.positions)
        self._rows[Rows.tokens] += tokens
        self._passes[Rows.tokens] += 1
        self._rows[Rows.wanted] += len(rows.wanted)
        self._passes[Rows.wanted] += len(rows.wanted) > 0
        for window in self._attended:
            for totals, earlier in (self._attended, rows.positions), (self._read, rows.starts):
                totals[window] += tokens + int((np.minimum(earlier, window - 1) if window else earlier).sum())

    def work(self) -> Work:
        return sum(self.work_by_node().values(), Work())

    def work_by_node(self) -> dict[Node, Work]:
        return {node: self._work_of(node, kind) for node, kind in self._rows_of.items()}

    def profile(self, before: dict[Node, Work], seconds: Sequence[float], elapsed: float) -> list[OpProfile]:
        """Of the one step since `before`, in which the nodes took `seconds`."""
        entries: dict[str, OpProfile] = {}
        for (node, work), time_taken in zip(self.work_by_node().items(), seconds, strict=True):
            entry = entries.setdefault(_describe(node), OpProfile(_describe(node)))
            entry.calls += 1
            entry.seconds += time_taken
            entry.work += work - before[node]
        return [*entries.values(), OpProfile("sampling and set-up", 1, elapsed - sum(seconds))]

    def _work_of(self, node: Node, kind: Rows) -> Work:
        if node.op == "paged_attention":
            window = node.settings["window"]
            return Work(self._read[window] * self._position_bytes, 4 * self._attended[window] * node.width)
        if node.op == "linear":
            once, rows = self._work_per_row(node.settings["matrix"]), self._rows[kind]
            return Work(self._passes[kind] * once.bytes_read, rows * once.float_ops, rows * once.int8_ops)
        if node.op == "experts":  # At the least, all of a step's rows choose the same ones.
            chosen, rows = node.inputs[1].width // 2, self._rows[kind]
            once = sum((self._work_per_row(node.settings[name][0]) for name in ("gate_up", "down")), Work())
            return Work(
                *(
                    chosen * each
                    for each in (
                        self._passes[kind] * once.bytes_read,
                        rows * once.float_ops,
                        rows * once.int8_ops,
                    )
                )
            )
        return Work()


def _describe(node: Node) -> str:
    if node.op != "linear":
        return node.op
    matrix = node.settings["matrix"]
    return f"linear {matrix.inputs} to {'2 x ' * matrix.gated}{matrix.outputs}, {' + '.join(matrix.formats)}"
