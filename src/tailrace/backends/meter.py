"""Counts the rows and attended positions of steps, and converts them to bytes and FLOPs on demand."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from tailrace.backends.interface import OpProfile, Work
from tailrace.backends.slots import StepRows
from tailrace.ops import Matrix
from tailrace.ops.caches import state_size
from tailrace.ops.graph import Node, Rows

_PAGED = ("paged_attention", "shared_attention")
_READERS = (*_PAGED, "row_attention", "choose_positions")


class Meter:
    def __init__(
        self,
        forward: list[Node],
        logits: list[Node],
        position_bytes: Callable[[int], float],
        work_per_row: Callable[[Matrix], Work],
        number_bytes: int = 2,
    ) -> None:
        """`position_bytes` gives a token's KV in a layer, and `number_bytes` is a value of a cached row."""
        self._number_bytes = number_bytes
        self._rows_of: dict[Node, Rows] = {node: node.rows for node in forward}
        self._rows_of.update((node, Rows.wanted) for node in logits)
        self._position_bytes = position_bytes
        self._work_per_row = work_per_row
        self._rows: Counter[Rows] = Counter()
        self._passes: Counter[Rows] = Counter()
        self._chunks = 0
        # By window (0 is none) and kind of rows: positions that rows attended to, and that chunks read.
        self._attended = {(_window_of(node), node.rows): 0 for node in forward if node.op in _READERS}
        self._read = dict(self._attended)

    def record(self, rows: StepRows) -> None:
        tokens = len(rows.positions)
        self._rows[Rows.tokens] += tokens
        self._passes[Rows.tokens] += 1
        self._chunks += len(rows.counts)
        self._rows[Rows.wanted] += len(rows.wanted)
        self._passes[Rows.wanted] += len(rows.wanted) > 0
        for window, kind in self._attended:
            own = rows.positions if kind == Rows.tokens else rows.positions[rows.wanted]
            for totals, earlier in (
                (self._attended, own),
                (self._read, rows.starts if kind == Rows.tokens else own),
            ):
                seen = np.minimum(earlier, window - 1) if window else earlier
                totals[window, kind] += len(own) + int(seen.sum())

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
        per_row, per_position = multiply_adds(node)
        if node.op in _READERS:
            if node.op in _PAGED:
                size = self._position_bytes(node.settings["layer"])
            else:
                size = node.inputs[1].width * self._number_bytes / node.settings.get("group", 1)
            key = _window_of(node), kind
            return Work(self._read[key] * size, 2 * self._attended[key] * per_position)
        if node.op in ("delta_rule", "selective_scan"):
            return Work(self._chunks * 4 * state_size(node), 2 * self._rows[kind] * per_row)
        once, rows = sum(map(self._work_per_row, _matrices_of(node)), Work()), self._rows[kind]
        return Work(self._passes[kind] * once.bytes_read, rows * once.float_ops, rows * once.int8_ops)


def multiply_adds(node: Node) -> tuple[int, float]:
    """For each row, and for each position that a row sees."""
    widths = [value.width for value in node.inputs]
    match node.op:
        case "paged_attention" | "shared_attention" | "full_attention":
            return 0, 2 * node.width
        case "row_attention":
            return 0, widths[0] + node.width
        case "choose_positions":
            return 0, widths[0] / node.settings["group"]
        case "delta_rule":
            return 3 * state_size(node), 0
        case "selective_scan":
            return 2 * state_size(node), 0
    return sum(each.inputs * each.outputs * (1 + each.gated) for each in _matrices_of(node)), 0


def _matrices_of(node: Node) -> Sequence[Matrix]:
    """Those that one row goes through. At the least, all of a step's rows choose the same experts."""
    if node.op == "experts":
        chosen, held = node.inputs[1].width // 2, len(node.settings["down"])
        # A rank that holds some of the experts has that share of the choices.
        own: int = chosen * held // node.settings.get("total", held)
        return [node.settings[name][0] for name in ("gate_up", "down")] * own
    return [node.settings["matrix"]] if node.op == "linear" else node.settings.get("matrices", ())


def _window_of(node: Node) -> int:
    is_sparse = node.op == "row_attention" and len(node.inputs) > 2
    return node.inputs[2].width if is_sparse else node.settings.get("window", 0)


def _describe(node: Node) -> str:
    if node.op != "linear":
        return node.op
    matrix = node.settings["matrix"]
    return f"linear {matrix.inputs} to {'2 x ' * matrix.gated}{matrix.outputs}, {' + '.join(matrix.formats)}"
