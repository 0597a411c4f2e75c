"""One small op interface. `reference` implements it in numpy, and `cpu` on our C++ kernels."""

from tailrace.ops.interface import Batch, CacheShape, Matrix, Ops, Tensor, Vector, WeightStore

__all__ = ["Batch", "CacheShape", "Matrix", "Ops", "Tensor", "Vector", "WeightStore"]
