"""Rewrites traced nodes into the fused ops that the kernels have."""

from collections import Counter

from tailrace.ops.graph import Node, Value


def fuse(nodes: list[Node], output: Value) -> tuple[list[Node], Value]:
    return _fuse_norms(_split_attention(nodes, output), output)


def _split_attention(nodes: list[Node], output: Value) -> list[Node]:
    """Puts the write to the cache before each attention, and in it the ropes of q and k."""
    uses = Counter(value.node for value in (output, *(value for node in nodes for value in node.inputs)))
    absorbed: set[Node] = set()
    result = []
    for node in nodes:
        if node.op == "paged_attention":
            q, k, v = inputs = node.inputs
            is_rotated = all(x.node.op == "rope" and x == x.node.value and uses[x.node] == 1 for x in (q, k))
            settings = {"layer": node.settings["layer"]}
            if is_rotated and (q.node.inputs[1], q.node.settings) == (k.node.inputs[1], k.node.settings):
                settings |= q.node.settings
                inputs = [q.node.inputs[0], k.node.inputs[0], v, q.node.inputs[1]]
                absorbed |= {q.node, k.node}
            result.append(Node("rope_and_store", q.width, inputs, settings))
            node.inputs = [result[-1].value]
        result.append(node)
    return [node for node in result if node not in absorbed]


def _fuse_norms(nodes: list[Node], output: Value) -> tuple[list[Node], Value]:
    """An add and the norm of its result become one node, whose columns are [sum | norm]."""
    moved: dict[Node, Value] = {}

    def current(value: Value) -> Value:
        if (norm := moved.get(value.node)) is None:
            return value
        return Value(norm.node, norm.start + value.start, value.width)

    for node in nodes:
        node.inputs = [current(value) for value in node.inputs]
        if node.op != "rms_norm" or len(node.settings["norm"]) != node.width:
            continue
        if (source := node.inputs[0].node).op == "add" and node.inputs[0] == source.value:
            moved[node] = Value(source, source.width, source.width)
            source.op, source.width, source.settings = "add_rms_norm", 2 * source.width, node.settings
    return [node for node in nodes if node not in moved], current(output)
