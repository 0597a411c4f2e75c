from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


class GatedMlp:
    """down(silu(gate(x)) * up(x))"""

    def __init__(self, weights: Weights, module: str, hidden: int, inner: int, *, bias: bool) -> None:
        halves = {f"{module}.gate_proj": inner, f"{module}.up_proj": inner}
        self.gate_up = weights.matrix(halves, hidden, bias=bias, gated=True)
        self.down = weights.matrix({f"{module}.down_proj": hidden}, inner, bias=bias)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.linear(x, self.gate_up), self.down)
