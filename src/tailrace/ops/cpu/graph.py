"""Records a model's ops as a list of nodes, and rewrites the list to do less work."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from tailrace.ops.cpu import _native
from tailrace.ops.cpu.ops import CpuOps


@dataclass(eq=False)
class Node:
    op: str
    width: int
    inputs: list["Value"]
    settings: dict[str, Any]
    rows: _native.Rows = _native.Rows.tokens

    @property
    def value(self) -> "Value":
        return Value(self, 0, self.width)


@dataclass(frozen=True)
class Value:
    """Some columns of a node's output."""

    node: Node
    start: int
    width: int


class Tracer(CpuOps):
    def __init__(self, cache: _native.KvCache | None) -> None:
        super().__init__(cache)
        self.nodes: list[Node] = []

    def input(self, width: int) -> Value:
        """Rows that the plan's caller provides."""
        return self._apply("input", width)

    def _apply(self, op: str, width: int, *inputs: Value, **settings: Any) -> Value:
        self.nodes.append(Node(op, width, list(inputs), settings))
        return self.nodes[-1].value

    def _width(self, x: Value) -> int:
        return x.width

    def _columns(self, x: Value, start: int, stop: int) -> Value:
        return Value(x.node, x.start + start, stop - start)


def fuse(nodes: list[Node], output: Value) -> list[Node]:
    """Folds into a linear the norm before it and the residual add after it. No bit changes."""
    uses = Counter(value.node for node in nodes for value in node.inputs)
    uses[output.node] += 1
    absorbed: set[Node] = set()

    def is_private(value: Value, op: str) -> bool:
        return value.node.op == op and value == value.node.value and uses[value.node] == 1

    for node in nodes:
        if node.op == "linear" and is_private(node.inputs[0], "rms_norm"):
            norm = node.inputs[0].node
            if len(norm.settings["norm"]) == norm.width:
                node.inputs, node.settings = norm.inputs, node.settings | norm.settings
                absorbed.add(norm)
        elif node.op == "add":
            for product, residual in (node.inputs[::-1], node.inputs):
                if is_private(product, "linear") and len(product.node.inputs) == 1:
                    node.op, node.settings = "linear", product.node.settings
                    node.inputs = [product.node.inputs[0], residual]
                    absorbed.add(product.node)
                    break
    return [node for node in nodes if node not in absorbed]


# A row of these depends only on the same row of their inputs.
ROW_BY_ROW = frozenset({"linear", "add", "rms_norm", "rope"})


def keep_wanted_rows(nodes: list[Node], output: Value) -> tuple[list[Node], Value]:
    """Runs all that follows the last attention only on the rows whose output is wanted."""
    cut = 1 + max(index for index, node in enumerate(nodes) if node.op not in ROW_BY_ROW)
    tail = nodes[cut:]
    gathers: dict[Node, Node] = {}

    def narrowed(value: Value) -> Value:
        if value.node in tail:
            return value
        gather = Node("gather", value.node.width, [value.node.value], {}, _native.Rows.wanted)
        return replace(value, node=gathers.setdefault(value.node, gather))

    for node in tail:
        node.rows = _native.Rows.wanted
        node.inputs = [narrowed(value) for value in node.inputs]
    output = narrowed(output)
    return [*nodes[:cut], *gathers.values(), *tail], output
