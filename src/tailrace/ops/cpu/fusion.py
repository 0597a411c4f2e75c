"""Rewrites traced nodes into the fused ops that the C++ has."""

from collections import Counter

from tailrace.ops.graph import Node, Value


def fuse(nodes: list[Node], output: Value) -> list[Node]:
    """Folds into a linear the norm before it, and the GELU and the residual add after it. No bit changes."""
    uses = Counter(value.node for node in nodes for value in node.inputs)
    uses[output.node] += 1
    absorbed: set[Node] = set()

    def is_private(value: Value, op: str) -> bool:
        return value.node.op == op and value == value.node.value and uses[value.node] == 1

    for node in nodes:
        if node.op == "linear" and is_private(node.inputs[0], "rms_norm"):
            norm = node.inputs[0].node
            if len(norm.settings["norm"]) == norm.width and "size" not in norm.settings:
                node.inputs, node.settings = norm.inputs, node.settings | norm.settings
                absorbed.add(norm)
        elif node.op == "gelu" and is_private(node.inputs[0], "linear"):
            linear = node.inputs[0].node
            is_plain = not linear.settings["matrix"].gated and "has_gelu" not in linear.settings
            if is_plain and len(linear.inputs) == 1:
                node.op, node.inputs = "linear", linear.inputs
                node.settings = linear.settings | {"has_gelu": True}
                absorbed.add(linear)
        elif node.op == "add":
            for product, residual in (node.inputs[::-1], node.inputs):
                if is_private(product, "linear") and len(product.node.inputs) == 1:
                    node.op, node.settings = "linear", product.node.settings
                    node.inputs = [product.node.inputs[0], residual]
                    absorbed.add(product.node)
                    break
    return [node for node in nodes if node not in absorbed]
