"""One small op interface. `reference` implements it in numpy, `cpu` in C++ and `cuda` in Triton."""

from tailrace.ops.interface import Batch, CacheShape, Experts, Gate, Matrix, Ops, Tensor, Vector, WeightStore

__all__ = ["Batch", "CacheShape", "Experts", "Gate", "Matrix", "Ops", "Tensor", "Vector", "WeightStore"]
