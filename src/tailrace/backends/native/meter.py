"""Counts what steps ask for, and prices it in bytes and operations when somebody wants to know."""

from collections import Counter

from tailrace.backends.interface import Step, Work
from tailrace.ops.cpu import _native
from tailrace.ops.cpu.graph import Node
from tailrace.ops.interface import FLOAT_FORMATS

TOKENS, WANTED = _native.Rows.tokens, _native.Rows.wanted


class Meter:
    def __init__(self, forward: list[Node], logits: list[Node], position_bytes: float) -> None:
        """`position_bytes` is the KV of one token in one layer."""
        self._rows_of = {node: node.rows for node in forward} | dict.fromkeys(logits, WANTED)
        self._position_bytes = position_bytes
        self._rows: Counter[_native.Rows] = Counter()
        self._passes: Counter[_native.Rows] = Counter()
        # By window, where 0 is none: positions that rows attended to, and that chunks read.
        self._attended = {node.settings["window"]: 0 for node in forward if node.op == "paged_attention"}
        self._read = dict(self._attended)

    def record(self, step: Step, wanted: int) -> None:
        for kind, rows in ((TOKENS, sum(step.counts)), (WANTED, wanted)):
            self._rows[kind] += rows
            self._passes[kind] += rows > 0
        for window in self._attended:
            for start, count in zip(step.starts, step.counts, strict=True):
                self._attended[window] += _attended_before(start + count, window) - _attended_before(
                    start, window
                )
                self._read[window] += count + (min(start, window - 1) if window else start)

    def work(self) -> Work:
        return sum(self.work_by_node().values(), Work())

    def work_by_node(self) -> dict[Node, Work]:
        return {node: self._work_of(node, kind) for node, kind in self._rows_of.items()}

    def _work_of(self, node: Node, kind: _native.Rows) -> Work:
        work = Work()
        if node.op == "paged_attention":
            window = node.settings["window"]
            work = Work(self._read[window] * self._position_bytes, 4 * self._attended[window] * node.width)
        elif node.op == "linear":
            matrix = node.settings["matrix"]
            for part, name in zip(matrix.parts, matrix.formats, strict=True):
                ops = 2 * self._rows[kind] * part.inputs * part.outputs * (1 + matrix.gated)
                work += Work(
                    self._passes[kind] * part.bytes, *((ops, 0) if name in FLOAT_FORMATS else (0, ops))
                )
        return work


def describe(node: Node) -> str:
    if node.op != "linear":
        return node.op
    matrix = node.settings["matrix"]
    return f"linear {matrix.inputs} to {'2 x ' * matrix.gated}{matrix.outputs}, {' + '.join(matrix.formats)}"


def _attended_before(end: int, window: int) -> int:
    growing = min(end, window or end)
    return growing * (growing + 1) // 2 + (end - growing) * window
