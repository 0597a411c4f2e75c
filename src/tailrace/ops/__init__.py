"""One small op interface. `reference` implements it in numpy, `cpu` in C++ and `cuda` in Triton."""

from tailrace.ops.interface import (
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
    Tensor,
    Vector,
    WeightStore,
)

__all__ = [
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
    "Tensor",
    "Vector",
    "WeightStore",
]
