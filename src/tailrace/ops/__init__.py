"""One small op interface. `reference` implements it in numpy, `cpu` in C++ and `cuda` in Triton."""

from tailrace.ops.interface import (
    Activation,
    Batch,
    CacheShape,
    DeltaRule,
    Experts,
    Gate,
    Grouping,
    Matrix,
    NgramHash,
    Ops,
    RowLayout,
    StateSpace,
    Tensor,
    Vector,
    WeightStore,
)

__all__ = [
    "Activation",
    "Batch",
    "CacheShape",
    "DeltaRule",
    "Experts",
    "Gate",
    "Grouping",
    "Matrix",
    "NgramHash",
    "Ops",
    "RowLayout",
    "StateSpace",
    "Tensor",
    "Vector",
    "WeightStore",
]
