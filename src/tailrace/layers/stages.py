"""A pipeline: each stage holds a run of the layers, and hands its output to the next."""

from collections.abc import Callable
from functools import partial
from typing import cast

from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor
from tailrace.ops.interface import RankOps

Layer = Callable[[Ops, Tensor, Tensor], Tensor]


def staged(weights: Weights, prefix: str, count: int, build: Callable[[int], Layer]) -> list[Layer]:
    """One for each of the model's layers, so that `forward` reads the same on every rank."""
    stages, layers = weights.shard.stages, []
    for stage, run in enumerate(stages.parts(count, "layers")):
        for index in run:
            if stage != stages.own:
                weights.leave_to_others(f"{prefix}.{index}")
            layers.append(build(index) if stage == stages.own else _elsewhere)
        layers[-1] = partial(_handing_over, layers[-1], stage, stage == stages.ranks - 1)
    return layers


def _elsewhere(ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
    return x


def _handing_over(layer: Layer, stage: int, is_last: bool, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
    return cast(RankOps, ops).hand_over(layer(ops, x, angles), stage, is_last)
