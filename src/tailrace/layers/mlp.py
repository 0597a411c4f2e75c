"""The dense MLP, and the mixture of experts (MoE)."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from tailrace.checkpoint import ModelConfig, TensorRef
from tailrace.checkpoint.pieces import transposed
from tailrace.errors import CheckpointError
from tailrace.layers.decoder_spec import SmallSize
from tailrace.layers.shard import Split, scaled
from tailrace.layers.weights import Cut, Weights
from tailrace.ops import Experts, Gate, Grouping, Matrix, Ops, Tensor, Vector
from tailrace.ops.interface import RankOps

# tanh(z) is 2 sigmoid(2z) - 1, which makes GELU's usual approximation a gate of our form.
GELU_GATE = Gate(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


def inner_cuts(weights: Weights, ranks: Split, inner: int, down: str, gated: bool = True) -> tuple[Cut, Cut]:
    """Of the first matrix, and of the tensor `down`: the ranks share out the channels between the two."""
    block = weights.block_of(down)
    if weights.format_of(down) == "block_fp8" and inner < block * ranks.ranks:
        block = 1  # Some rank would get no block, so `down` is cut within blocks, and is expanded.
    own = ranks.part(inner, "inner channels of an MLP", block)
    return Cut([own, scaled(own, plus=inner)] if gated else [own]), Cut(columns=own)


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
        return self.ranks.sum(ops, self.before_all_reduce(ops, x))

    def before_all_reduce(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.linear(x, self.gate_up, self.gate), self.down)


class SquaredReluMlp:
    """down(relu(up(x))²), with no gate."""

    def __init__(
        self,
        weights: Weights,
        module: str,
        hidden: int,
        inner: int,
        *,
        bias: bool,
        ranks: Split | None = None,
    ) -> None:
        self.ranks = ranks or weights.shard.tensor
        rows, columns = inner_cuts(weights, self.ranks, inner, f"{module}.down_proj.weight", gated=False)
        self.up = weights.matrix({f"{module}.up_proj": inner}, hidden, bias=bias, cut=rows)
        self.down = weights.matrix({f"{module}.down_proj": hidden}, inner, bias=bias, cut=columns)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.ranks.sum(ops, self.before_all_reduce(ops, x))

    def before_all_reduce(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.activate(ops.linear(x, self.up), "relu2"), self.down)


class Routing(NamedTuple):
    experts: int
    chosen: int
    renormalizes: bool
    grouping: Grouping | None = None
    scales: Vector | None = None
    """A factor on each expert's routing weight."""

    @classmethod
    def read(cls, config: ModelConfig, experts: int, chosen: int, renormalizes: bool = True) -> "Routing":
        """With the family's defaults. transformers has several names for the number of experts."""
        key = next((key for key in ("num_experts", "num_local_experts") if key in config), "n_routed_experts")
        experts = config.value(key, SmallSize, experts)
        chosen = config.value("num_experts_per_tok", SmallSize, chosen)
        if chosen > experts:
            raise CheckpointError(f"num_experts_per_tok is {chosen}, but there are {experts} experts.")
        return cls(experts, chosen, renormalizes)


def _own_experts(weights: Weights, module: str, count: int) -> range:
    own = weights.shard.experts.part(count, "experts")
    for other in set(range(count)).difference(own):
        weights.leave_to_others(f"{module}.{other}")
    return own


def squared_relu_experts(weights: Weights, module: str, count: int, hidden: int, inner: int) -> Experts:
    """This rank's, from a module for each expert, or from stacks of [expert, output, input]."""
    own, ranks = _own_experts(weights, module, count), weights.shard.within_expert
    if f"{module}.up_proj" not in weights:
        mlps = [
            SquaredReluMlp(weights, f"{module}.{each}", hidden, inner, bias=False, ranks=ranks)
            for each in own
        ]
        return Experts([each.up for each in mlps], [each.down for each in mlps], activation="relu2")
    ups = weights.tensor(f"{module}.up_proj", count, inner, hidden).matrices()
    downs = weights.tensor(f"{module}.down_proj", count, hidden, inner).matrices()
    rows, columns = inner_cuts(weights, ranks, inner, f"{module}.down_proj", gated=False)
    return Experts(
        [weights.matrix_of([ups[each]], cut=rows) for each in own],
        [weights.matrix_of([downs[each]], cut=columns) for each in own],
        activation="relu2",
    )


def expert_modules(
    weights: Weights,
    module: str,
    count: int,
    hidden: int,
    inner: int,
    *,
    bias: bool,
    names: Sequence[str] = GatedMlp.NAMES,
) -> Experts:
    """This rank's, of `<module>.0` and so on."""
    shard, own = weights.shard, _own_experts(weights, module, count)
    mlps = [
        GatedMlp(
            weights, f"{module}.{expert}", hidden, inner, bias=bias, names=names, ranks=shard.within_expert
        )
        for expert in own
    ]
    return Experts([each.gate_up for each in mlps], [each.down for each in mlps])


def _stacked_experts(
    weights: Weights, module: str, count: int, hidden: int, inner: int
) -> list[list[TensorRef]]:
    """Each expert's gated matrix, and each one's `down`. Qwen3-VL publishes both stacks transposed."""
    shapes = {f"{module}.gate_up_proj": (2 * inner, hidden), f"{module}.down_proj": (hidden, inner)}
    # One of the two may be square, but not both.
    if all(weights.shape_of(name) == (count, *shape[::-1]) for name, shape in shapes.items()):
        stacks = (weights.tensor(name, count, *shape[::-1]) for name, shape in shapes.items())
        return [list(map(transposed, stack.matrices())) for stack in stacks]
    return [weights.tensor(name, count, *shape).matrices() for name, shape in shapes.items()]


class Moe:
    """Each token goes through the few MLPs that a router likes best. Every rank has the router."""

    def __init__(self, weights: Weights, router: Matrix, routing: Routing, experts: Experts) -> None:
        self.ranks, self.own = weights.shard.tensor, weights.shard.experts.part(routing.experts, "experts")
        self.router, self.routing, self.experts = router, routing, experts

    @classmethod
    def of_modules(
        cls,
        weights: Weights,
        module: str,
        routing: Routing,
        hidden: int,
        inner: int,
        names: Sequence[str] = GatedMlp.NAMES,
        router: str = "gate",
        gate: Gate | None = None,
    ) -> "Moe":
        """For checkpoints that have a module for each expert, or [expert, output, input] for all."""
        matrix = weights.matrix({f"{module}.{router}": routing.experts}, hidden, exact=True)
        if f"{module}.experts.gate_up_proj" in weights:
            gate_up, down = _stacked_experts(weights, f"{module}.experts", routing.experts, hidden, inner)
            own = weights.shard.experts.part(routing.experts, "experts")
            rows, columns = inner_cuts(weights, weights.shard.within_expert, inner, down[0].name)
            experts = Experts(
                [weights.matrix_of([gate_up[each]], gated=True, cut=rows) for each in own],
                [weights.matrix_of([down[each]], cut=columns) for each in own],
            )
        else:
            experts = expert_modules(
                weights, f"{module}.experts", routing.experts, hidden, inner, bias=False, names=names
            )
        return cls(weights, matrix, routing, experts._replace(gate=gate))

    def __call__(self, ops: Ops, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        return self.ranks.sum(ops, self.before_all_reduce(ops, x, router_input))

    def before_all_reduce(self, ops: Ops, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        count, chosen, renormalizes, grouping, scales = self.routing
        logits = ops.linear(x if router_input is None else router_input, self.router)
        choices = ops.choose_experts(logits, chosen, renormalizes, grouping, scales)
        if len(self.own) == count:
            return ops.experts(x, choices, self.experts)
        return cast(RankOps, ops).own_experts(x, choices, self.experts, self.own.start, count)


class SharedExpertMoe:
    """Adds an expert that every token goes through. The sigmoid of `gate`'s one output scales it."""

    def __init__(self, routed: Moe, shared: GatedMlp | SquaredReluMlp, gate: Matrix | None = None) -> None:
        self.routed, self.shared, self.gate = routed, shared, gate

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        routed, shared = self.routed.before_all_reduce(ops, x), self.shared.before_all_reduce(ops, x)
        if self.gate is None:
            return self.routed.ranks.sum(ops, ops.add(routed, shared))
        return self.routed.ranks.sum(ops, ops.spread(shared, ops.linear(x, self.gate), onto=routed))
