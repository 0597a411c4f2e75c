from collections.abc import Sequence
from typing import NamedTuple

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError
from tailrace.layers.decoder_spec import SmallSize
from tailrace.layers.mlp import GatedMlp
from tailrace.layers.weights import Weights
from tailrace.ops import Experts, Grouping, Matrix, Ops, Tensor


class Routing(NamedTuple):
    experts: int
    chosen: int
    renormalizes: bool
    grouping: Grouping | None = None

    @classmethod
    def read(cls, config: ModelConfig, experts: int, chosen: int, renormalizes: bool = True) -> "Routing":
        """With the family's defaults. transformers has several names for the number of experts."""
        key = next((key for key in ("num_experts", "num_local_experts") if key in config), "n_routed_experts")
        experts, chosen = (
            config.value(key, SmallSize, experts),
            config.value("num_experts_per_tok", SmallSize, chosen),
        )
        if chosen > experts:
            raise CheckpointError(f"num_experts_per_tok is {chosen}, but there are {experts} experts.")
        return cls(experts, chosen, renormalizes)


class Moe:
    """Each token goes through the few gated MLPs that a router likes best."""

    def __init__(self, router: Matrix, routing: Routing, experts: Experts) -> None:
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
    ) -> "Moe":
        """For checkpoints that have a module for each expert, or [expert, output, input] for all."""
        router = weights.matrix({f"{module}.gate": routing.experts}, hidden, exact=True)
        if (name := f"{module}.experts.gate_up_proj") in weights:
            gate_up = weights.tensor(name, routing.experts, 2 * inner, hidden).matrices()
            down = weights.tensor(f"{module}.experts.down_proj", routing.experts, hidden, inner).matrices()
            experts = Experts(
                [weights.matrix_of([each], gated=True) for each in gate_up],
                [weights.matrix_of([each]) for each in down],
            )
            return cls(router, routing, experts)
        mlps = [
            GatedMlp(weights, f"{module}.experts.{expert}", hidden, inner, bias=False, names=names)
            for expert in range(routing.experts)
        ]
        return cls(router, routing, Experts([each.gate_up for each in mlps], [each.down for each in mlps]))

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        _, chosen, renormalizes, grouping = self.routing
        choices = ops.choose_experts(ops.linear(x, self.router), chosen, renormalizes, grouping)
        return ops.experts(x, choices, self.experts)
