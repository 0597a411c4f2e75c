from collections.abc import Sequence

from tailrace.layers.weights import Weights
from tailrace.ops import Gate, Ops, Tensor


class GatedMlp:
    """down(silu(gate(x)) * up(x)), or the same with another `gate`."""

    NAMES = ("gate_proj", "up_proj", "down_proj")

    def __init__(
        self,
        weights: Weights,
        module: str,
        hidden: int,
        inner: int,
        *,
        bias: bool,
        names: Sequence[str] = NAMES,
        gate: Gate | None = None,
    ) -> None:
        """With two `names`, the first module holds both halves."""
        *halves, down = (f"{module}.{name}" for name in names)
        self.gate = gate
        self.gate_up = weights.matrix(
            dict.fromkeys(halves, 2 * inner // len(halves)), hidden, bias=bias, gated=True
        )
        self.down = weights.matrix({down: hidden}, inner, bias=bias)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.linear(x, self.gate_up, self.gate), self.down)
