from collections.abc import Sequence

from tailrace.layers.shard import Split, scaled
from tailrace.layers.weights import Cut, Weights
from tailrace.ops import Gate, Ops, Tensor


def inner_cuts(weights: Weights, ranks: Split, inner: int, down: str) -> tuple[Cut, Cut]:
    """Of the gated matrix, and of the tensor `down`: the ranks share out the channels between the two."""
    own = ranks.part(inner, "inner channels of an MLP", weights.block_of(down))
    return Cut([own, scaled(own, plus=inner)]), Cut(columns=own)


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
        ranks: Split | None = None,
    ) -> None:
        """With two `names`, the first module holds both halves."""
        *halves, down = (f"{module}.{name}" for name in names)
        self.gate, self.ranks = gate, ranks or weights.shard.tensor
        rows, columns = inner_cuts(weights, self.ranks, inner, f"{down}.weight")
        self.gate_up = weights.matrix(
            dict.fromkeys(halves, 2 * inner // len(halves)), hidden, bias=bias, gated=True, cut=rows
        )
        self.down = weights.matrix({down: hidden}, inner, bias=bias, cut=columns)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.ranks.sum(ops, ops.linear(ops.linear(x, self.gate_up, self.gate), self.down))
