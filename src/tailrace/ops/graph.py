"""Records a model's ops as a list of nodes, for a device to rewrite and replay."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeVar

from tailrace.ops.interface import Experts, RankGroup
from tailrace.ops.named import NamedOps

Buffer = TypeVar("Buffer")
Kind = TypeVar("Kind", bound=Hashable)


class Rows(Enum):
    """Which of a step's rows a node runs on."""

    tokens = 0
    wanted = 1


@dataclass(eq=False)
class Node:
    op: str
    width: int
    inputs: list["Value"]
    settings: dict[str, Any]
    rows: Rows = Rows.tokens

    @property
    def value(self) -> "Value":
        return Value(self, 0, self.width)


@dataclass(frozen=True)
class Value:
    """Some columns of a node's output."""

    node: Node
    start: int
    width: int


class Tracer(NamedOps):
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def input(self, width: int) -> Value:
        """Rows that the plan's caller provides."""
        return self._apply("input", width)

    def all_reduce(self, x: Value, group: RankGroup) -> Value:
        return self._apply("all_reduce", x.width, x, group=group)

    def all_gather(self, x: Value, widths: Sequence[int], group: RankGroup) -> Value:
        return self._apply("all_gather", sum(widths), x, group=group, widths=widths)

    def send_to_next_stage(self, x: Value, stage: int, is_last: bool) -> Value:
        # No attention follows the last stage, so every rank cuts that one down to the wanted rows.
        return self._apply(
            "hand_back" if is_last else "send_to_next_stage", x.width, x, group="stages", stage=stage
        )

    def own_experts(self, x: Value, choices: Value, experts: Experts, first: int, total: int) -> Value:
        return self._apply("experts", x.width, x, choices, **experts._asdict(), first=first, total=total)

    def _apply(self, op: str, width: int, *inputs: Value, **settings: Any) -> Value:
        self.nodes.append(Node(op, width, list(inputs), settings))
        return self.nodes[-1].value

    def _width(self, x: Value) -> int:
        return x.width

    def _columns(self, x: Value, start: int, stop: int) -> Value:
        return Value(x.node, x.start + start, stop - start)


# A row of these depends only on the same row of their inputs.
ROW_BY_ROW = frozenset(
    {"linear", "add", "rms_norm", "layer_norm", "gelu", "tanh", "rope", "scale", "choose_experts", "experts"}
    | {"head_linear", "concatenate", "gated", "mix_streams", "spread", "agreement"}
    | {"all_reduce", "all_gather", "hand_back"}
)
EXCHANGES = frozenset({"all_reduce", "all_gather", "send_to_next_stage", "hand_back"})


def keep_wanted_rows(nodes: list[Node], output: Value) -> tuple[list[Node], Value]:
    """Runs all that follows the last attention only on the rows whose output is wanted."""
    cut = 1 + max(index for index, node in enumerate(nodes) if node.op not in ROW_BY_ROW)
    tail = nodes[cut:]
    gathers: dict[Node, Node] = {}

    def narrowed(value: Value) -> Value:
        if value.node in tail:
            return value
        gather = Node("gather", value.node.width, [value.node.value], {}, Rows.wanted)
        return replace(value, node=gathers.setdefault(value.node, gather))

    for node in tail:
        node.rows = Rows.wanted
        node.inputs = [narrowed(value) for value in node.inputs]
    output = narrowed(output)
    return [*nodes[:cut], *gathers.values(), *tail], output


def assign_buffers(
    nodes: list[Node], output: Value, kind_of: Callable[[Node], Kind], allocate: Callable[[Kind], Buffer]
) -> dict[Node, Buffer]:
    """A buffer is used again once its last reader has run, so all layers share a few of each kind."""
    last_reader = {value.node: node for node in nodes for value in node.inputs}
    last_reader.pop(output.node, None)
    given = {node: allocate(kind_of(node)) for node in nodes if node.op == "given"}  # written before the step
    idle: defaultdict[Kind, list[Buffer]] = defaultdict(list)
    buffers: dict[Node, Buffer] = {}
    for node in nodes:
        kind = kind_of(node)
        buffers[node] = given[node] if node in given else idle[kind].pop() if idle[kind] else allocate(kind)
        for source in dict.fromkeys(value.node for value in node.inputs):
            if last_reader.get(source) is node and source not in given:
                idle[kind_of(source)].append(buffers[source])
    return buffers
